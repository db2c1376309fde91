"""The system calls for namespaces and mounts, which Python 3.8 lacks."""

from __future__ import annotations

import ctypes
import os

from rota.node.processes import libc

AT_EMPTY_PATH, AT_RECURSIVE = 0x1000, 0x8000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, RECURSIVE, SLAVE, SHARED = 1 << 12, 1 << 14, 1 << 19, 1 << 20

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS = 0x20000, 0x8000000, 0x10000000
_NEW_PIDS, _NEW_NETWORK = 0x20000000, 0x40000000
_MOUNT_SETATTR = 442
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"

APPARMOR_CAUSE = "AppArmor keeps user namespaces from ordinary users, as it does on Ubuntu from 24.04"
APPARMOR_FIX = (
    "An admin can allow them with `sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, and keep that setting in "
    "/etc/sysctl.d."
)


def apparmor_restricts() -> bool:
    """Return whether AppArmor denies this user the privileges that a user namespace would give."""
    try:
        with open(_APPARMOR_SWITCH, "rb") as switch:
            return os.geteuid() != 0 and switch.read(1) == b"1"
    except OSError:
        return False


def own_users(seen_as: tuple[int, int]) -> None:
    """Enter a new user namespace, in which this process has that uid and gid."""
    uid, gid = (f"{inside} {outside} 1" for inside, outside in zip(seen_as, (os.geteuid(), os.getegid())))
    call(libc.unshare(_NEW_USERS))
    for name, text in (("setgroups", "deny"), ("uid_map", uid), ("gid_map", gid)):
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())


def own_unmapped_users() -> None:
    """Enter a new user namespace, whose ids another process must map."""
    call(libc.unshare(_NEW_USERS))


def own_mounts() -> None:
    """Enter a new mount namespace, which receives its parent's mounts and changes nothing there."""
    call(libc.unshare(_NEW_MOUNTS))
    mount("none", "/", RECURSIVE | SLAVE)


def own_ipc() -> None:
    """Enter a new namespace for System V objects and POSIX message queues."""
    call(libc.unshare(_NEW_IPC))


def own_pids() -> None:
    """Make this process's next child the first process of a new PID namespace."""
    call(libc.unshare(_NEW_PIDS))


def own_network(with_users: bool) -> None:
    """Enter a new network namespace, in which anyone may listen on any port.

    `with_users` gives it a new user namespace as its owner, so that it can be managed with no power over the machine.
    """
    call(libc.unshare(_NEW_NETWORK | (_NEW_USERS if with_users else 0)))
    with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "wb") as setting:
        setting.write(b"0")


def map_root(pid: int, uid: int, gid: int) -> None:
    """Make that user the root of a process's new user namespace, and its only user."""
    for name, number in (("uid_map", uid), ("gid_map", gid)):
        with open(f"/proc/{pid}/{name}", "wb") as file:
            file.write(b"0 %d 1" % number)


def join(namespace: int) -> None:
    call(libc.setns(namespace, 0))


def join_mounts(namespace: int, root: int) -> None:
    """Join a mount namespace and chroot to `root`.

    Joining alone would use the namespace's own root, and so escape a chroot.
    """
    call(libc.setns(namespace, _NEW_MOUNTS))
    os.fchdir(root)
    os.chroot(".")


def no_new_privileges() -> None:
    """Stop setuid programs from giving this process and its descendants any privileges."""
    call(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def forbid_tracing() -> None:
    """Stop others from tracing this process, even those with every capability in a user namespace that it made."""
    call(libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))


def seal(mounted: int) -> int:
    """Make a mount and all below it read-only. Return -1 on failure."""
    return restrict(mounted, READ_ONLY)


def restrict(mounted: int, flags: int) -> int:
    """Set flags on a mount and all below it. Return -1 on failure, as always before Linux 5.12."""
    return _set_attributes(mounted, AT_RECURSIVE, flags, 0)


def relax(mounted: int, flags: int) -> int:
    """Clear flags on that mount alone. Return -1 on failure."""
    return _set_attributes(mounted, 0, 0, flags)


def _set_attributes(mounted: int, reach: int, added: int, removed: int) -> int:
    changes = (ctypes.c_uint64 * 4)(added, removed)
    result: int = libc.syscall(_MOUNT_SETATTR, mounted, b"", AT_EMPTY_PATH | reach, changes, ctypes.c_size_t(32))
    return result


def mount(source: int | str, target: int | str, flags: int, kind: bytes | None = None, data: bytes = b"") -> None:
    call(libc.mount(os.fsencode(str(source)), os.fsencode(str(target)), kind, ctypes.c_ulong(flags), data or None))


def call(result: int) -> int:
    """Return the result of a libc call, or raise its errno if it failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
