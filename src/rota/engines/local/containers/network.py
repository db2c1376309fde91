"""Decides whether containers can have networks of their own, and writes the files by which they resolve names."""

import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from rota.model.checks import Check, Health
from rota.node.isolation.network import ADDRESS, GATEWAY, RESOLVER, RESOLVER_6, TUN
from rota.node.spool import Bind, Network, Spool

_PROGRAM = "slirp4netns"
_MACHINE_NAMES = "host.docker.internal host.containers.internal"


def for_container(published: Sequence[int]) -> Network | None:
    """Return a container's network, or None where it must share the machine's."""
    program = shutil.which(_PROGRAM)
    return Network(program, sorted(set(published))) if program and not _what_is_missing() else None


def check() -> Check:
    if fix := _what_is_missing():
        detail = "Containers share the machine's network, so two cannot listen on the same port."
        return Check("Container network", Health.WARNING, detail, fix)
    return Check("Container network", Health.OK, f"Each container has its own, through {_PROGRAM}.")


def write_files(spool: Spool) -> Iterator[Bind]:
    """Write the container's /etc/hosts and /etc/resolv.conf in its spool, and yield their mounts."""
    for name, adapt in (("hosts", _hosts), ("resolv.conf", _resolvers)):
        machines = ""
        with suppress(FileNotFoundError):
            machines = os.fsdecode(Path("/etc", name).read_bytes())
        spool.write(name, os.fsencode("".join(f"{line}\n" for line in adapt(machines.splitlines()))))
        Path(spool.file(name)).chmod(0o644)
        yield Bind(spool.file(name), f"/etc/{name}")


def _what_is_missing() -> str | None:
    """Return what an admin must do before containers can have their own networks, if anything."""
    if not shutil.which(_PROGRAM):
        return f"Install the package {_PROGRAM}."
    if not os.access(TUN, os.R_OK | os.W_OK):
        return f"Run `modprobe tun` and `chmod 666 {TUN}`."
    if Path("/proc/sys/user/max_user_namespaces").read_text().strip() == "0":
        return "Allow user namespaces, with `sysctl -w user.max_user_namespaces=10000`."
    return None


def _hosts(lines: Sequence[str]) -> Iterator[str]:
    """Adapt the machine's hosts file, so that the host name means the container.

    torchrun, gloo and MPI listen and connect by that name.
    """
    own = socket.gethostname()
    yield "127.0.0.1 localhost"
    yield f"{ADDRESS} {own}"
    yield f"{GATEWAY} {_MACHINE_NAMES}"
    for words in (line.partition("#")[0].split() for line in lines):
        if len(kept := [word for word in words if word != own]) > 1:
            yield " ".join(kept)


def _resolvers(lines: Sequence[str]) -> Iterator[str]:
    """Adapt the machine's resolv.conf, whose name servers on loopback are reached through slirp4netns."""
    for line in lines:
        with suppress(ValueError):
            keyword, server, *_ = line.split()
            if keyword == "nameserver" and (address := ip_address(server)).is_loopback:
                line = f"nameserver {RESOLVER if address.version == 4 else RESOLVER_6}"
        yield line
