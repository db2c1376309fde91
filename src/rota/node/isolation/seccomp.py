"""The seccomp filter of a container's processes, built with libseccomp, which every container runtime needs too.

Like Docker's default profile, it closes the parts of the kernel that ordinary programs do not need. Debuggers, NUMA
policies and the calls by which CUDA and MPI share memory are allowed.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
from functools import lru_cache

_REFUSED = """
    mount umount umount2 pivot_root chroot move_mount open_tree fsopen fsconfig fsmount fspick mount_setattr
    unshare setns bpf perf_event_open userfaultfd fanotify_init add_key keyctl request_key open_by_handle_at
    init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff acct quotactl quotactl_fd
    syslog lookup_dcookie iopl ioperm vm86 vm86old uselib ustat sysfs vhangup
    settimeofday stime clock_settime sethostname setdomainname
"""
# Programs fall back to older calls if these seem not to exist. A filter cannot read the flags of clone3.
_ABSENT = "clone3 io_uring_setup io_uring_enter io_uring_register"
_NAMESPACE_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)  # CLONE_NEW*
_REFUSED_FAMILIES = (socket.AF_ALG, socket.AF_VSOCK)
_32_BIT_OF = {"x86_64": b"x86", "aarch64": b"arm"}

_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_MASKED_EQUAL, _ALL_OF_AN_INT = 7, 0xFFFFFFFF
_KEEP_SPECULATION = 7  # without it, kernels before 5.16 slow every filtered process


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


class Filter:
    def __init__(self) -> None:
        self._library = library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        self._rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
        library.seccomp_attr_set(self._rules, _KEEP_SPECULATION, 1)
        if name := _32_BIT_OF.get(os.uname().machine):
            _check(library.seccomp_arch_add(self._rules, library.seccomp_arch_resolve_name(name)))
        for call in _REFUSED.split():
            self._refuse(call, errno.EPERM)
        for call in _ABSENT.split():
            self._refuse(call, errno.ENOSYS)
        for flag in _NAMESPACE_FLAGS:
            self._refuse("clone", errno.EPERM, _Comparison(0, _MASKED_EQUAL, flag, flag))
        for family in _REFUSED_FAMILIES:
            self._refuse("socket", errno.EPERM, _Comparison(0, _MASKED_EQUAL, _ALL_OF_AN_INT, family))

    def apply(self) -> None:
        """Filter this process and its descendants, for good."""
        _check(self._library.seccomp_load(self._rules))

    def _refuse(self, call: str, error: int, *conditions: _Comparison) -> None:
        number = self._library.seccomp_syscall_resolve_name(call.encode())
        if number != -1:  # the library is older than the call
            array = (_Comparison * len(conditions))(*conditions)
            _check(self._library.seccomp_rule_add_array(self._rules, _FAIL_WITH | error, number, len(array), array))


@lru_cache(1)
def for_containers() -> Filter:
    """Return the filter. The first call must be outside the container, or it would load the image's library."""
    return Filter()


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"seccomp: {os.strerror(-result)}")
