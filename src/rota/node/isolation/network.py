"""Connects a container's network namespace to the outside, through slirp4netns.

slirp4netns turns the container's packets into ordinary connections, which it makes as the run's owner and in the
attempt's cgroup. So a container reaches what its owner's shell does, and the machine needs no bridge, forwarding or
firewall rule. Nothing can connect to the container, except at its published ports.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import stat

from rota.node.isolation import kernel
from rota.node.isolation.cgroups import Cgroup
from rota.node.spool import Network

# slirp4netns gives these places in the subnet fixed meanings.
SUBNET = "192.168.127.0/24"
GATEWAY = "192.168.127.2"  # the machine's loopback
ADDRESS = "192.168.127.100"  # the container's own
RESOLVER, RESOLVER_6 = "192.168.127.3", "fd00::3"  # the machine's first name server of each family
TUN = "/dev/net/tun"

_OPTIONS = ("--configure", "--mtu=65520", f"--cidr={SUBNET}", "--enable-ipv6", "--netns-type=path")
_API = "/dev/shm/api"  # in a /dev/shm of its own


class Slirp:
    """A slirp4netns process, which ends when this process does."""

    def __init__(self, network: Network, user: int, net: int, cgroup: Cgroup) -> None:
        """Start it for the network namespace `net`, which belongs to `user`, whose root is the run's owner."""
        self._published = network.published
        (self._ready, ready), (self._errors, errors), (lifeline, _) = os.pipe(), os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.dup2(errors, 2)
                cgroup.enter()
                _become_owner(user)
                for fd in (ready, lifeline, net):
                    os.set_inheritable(fd, True)
                options = [*_OPTIONS, f"--ready-fd={ready}", f"--exit-fd={lifeline}", f"--api-socket={_API}"]
                os.execve(network.program, [network.program, *options, f"/proc/self/fd/{net}", "eth0"], {})
            except OSError as error:
                os.write(2, os.fsencode(str(error)))
            finally:
                os._exit(1)
        for fd in (ready, errors, lifeline):
            os.close(fd)

    def finish_starting(self) -> None:
        """Wait until the network is up, and publish its ports."""
        with open(self._ready, "rb") as readiness, open(self._errors, errors="replace") as complaint:
            if not readiness.read(1):
                raise OSError(f"slirp4netns could not give it a network: {' '.join(complaint.read().split())[:300]}")
        for port in self._published:
            for protocol in ("tcp", "udp"):
                _publish(self.pid, protocol, port)


def _become_owner(user: int) -> None:
    """Give this process the mounts that slirp4netns needs, and make it root of that user namespace alone."""
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # nobody reads its warnings
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.umask(0)
    if os.geteuid():
        kernel.join(user)
        _own_api_folder()
        return
    _own_api_folder()
    kernel.mount("tun", os.path.dirname(TUN), kernel.NO_SUID, b"tmpfs", b"mode=755,size=4k")
    os.mknod(TUN, stat.S_IFCHR | 0o666, os.makedev(10, 200))  # the machine's may be closed to the owner
    os.setgroups([])
    kernel.join(user)
    os.setgid(0)
    os.setuid(0)


def _own_api_folder() -> None:
    kernel.own_mounts()
    kernel.mount("api", os.path.dirname(_API), kernel.NO_SUID | kernel.NO_DEVICES, b"tmpfs", b"size=4k")


def _publish(pid: int, protocol: str, port: int) -> None:
    """Have slirp4netns listen on a port of the machine, and pass what arrives to the same port of the container."""
    rule = {"proto": protocol, "host_addr": "0.0.0.0", "host_port": port, "guest_port": port}
    with socket.socket(socket.AF_UNIX) as api:
        api.connect(f"/proc/{pid}/root{_API}")
        api.sendall(json.dumps({"execute": "add_hostfwd", "arguments": rule}).encode())
        api.shutdown(socket.SHUT_WR)
        if "return" not in json.loads(api.recv(4096) or "{}"):
            raise OSError(f"port {port} cannot be published, since it is taken on this machine or is for root alone")
