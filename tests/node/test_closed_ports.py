"""A run's ports are open to its owner, and closed to everyone else unless it publishes them."""

import socket
import subprocess
import sys

import pytest

from rota.engines.local import hierarchies, isolation
from rota.node.spool import PortFilter
from tests.support import machines, needs
from tests.support.lab import until

pytestmark = needs.root

# Answers on the TCP and UDP ports that it is given, over IPv4 and IPv6.
SERVE = """
import select, socket, sys
listeners = []
for port in map(int, sys.argv[1:]):
    listeners.append(socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True))
    listeners.append(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
    listeners[-1].bind(("::", port))
print("listening", flush=True)
while True:
    for each in select.select(listeners, [], [])[0]:
        each.accept()[0].send(b"hi") if each.type == socket.SOCK_STREAM else each.sendto(b"hi", each.recvfrom(9)[1])
"""
# Prints how many of the hosts answered, over TCP and over UDP.
CALL = """
import socket, sys
patience, port, *hosts = sys.argv[1:]
def answers(host, kind):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind) as caller:
        caller.settimeout(float(patience))
        try:
            caller.connect((host, int(port))) if kind == socket.SOCK_STREAM else caller.sendto(b"?", (host, int(port)))
            return caller.recv(9) == b"hi"
        except OSError:
            return False
print(*(sum(answers(host, kind) for host in hosts) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)))
"""
BOTH, NEITHER = "2 2\n", "0 0\n"


@pytest.fixture(autouse=True)
def filters_work(claimed):
    try:
        trial = PortFilter(0, [], isolation.offset_of("sock", "sk_uid"))
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"needs IPv6 and a kernel with BTF: {error}")
    if not hierarchies.closing_ports(claimed, trial):
        pytest.skip("needs eBPF filters on cgroup v2")


def free_ports(count):
    held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    numbers = [each.getsockname()[1] for each in held]
    for each in held:
        each.close()
    return numbers


def serve(member, *ports, options=()):
    run = member.submit(*options, "--", "python3", "-Sc", SERVE, *ports)
    until(lambda: member.logs(run) == "listening\n")
    return run


def call(port, patience):
    return "python3", "-Sc", CALL, patience, port, "127.0.0.1", "::1"


def test_a_jobs_ports_are_open_to_its_owners_login_and_other_runs(shared):
    (port,) = free_ports(1)
    run = serve(shared.bob, port)
    assert shared.bob.execute(*call(port, 60)).stdout == BOTH
    assert shared.bob("run", "--", *call(port, 60)).stdout == BOTH
    assert shared.bob("exec", run, "--", *call(port, 60)).stdout == BOTH


def test_other_users_reach_only_the_ports_that_a_job_publishes(shared):
    closed, published = free_ports(2)
    serve(shared.bob, closed, published, options=("--publish", published))
    assert shared.carol.execute(*call(published, 60)).stdout == BOTH
    assert shared.carol.execute(*call(closed, 0.2)).stdout == NEITHER
    assert shared.carol("run", "--", *call(closed, 0.2)).stdout == NEITHER


def test_a_job_gets_replies_from_other_users_servers(shared):
    (port,) = free_ports(1)
    with shared.carol.popen("python3", "-Sc", SERVE, port) as server:
        try:
            server.stdout.readline()
            assert shared.bob("run", "--", *call(port, 60)).stdout == BOTH
        finally:
            server.kill()


@machines.needed
def test_ports_are_closed_where_only_cgroup_v1_is_mounted(shared):
    if not any(each.version == 1 for each in hierarchies.mounts()):
        pytest.skip("needs cgroup v1")
    shared("server", "stop")
    shared.fork_server = None
    machines.start_server(shared, "mount -t tmpfs run /run; umount -a -t cgroup2")
    (port,) = free_ports(1)
    serve(shared.bob, port)
    assert shared.bob.execute(*call(port, 60)).stdout == BOTH
    assert shared.carol.execute(*call(port, 0.2)).stdout == NEITHER


# Runs in a network namespace of its own, which is the machine, and makes a second one for the other machine.
TWO_MACHINES = """
import os, subprocess, sys
from rota.engines.local.isolation import offset_of
from rota.node.isolation import ports
from rota.node.spool import PortFilter
cgroup, serve, call = sys.argv[1:]
ports.filters.attach(cgroup, PortFilter(0, [81], offset_of("sock", "sk_uid")))
def start(*command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process
other = start("unshare", "--net", "sh", "-c", "echo; exec sleep 600")
server = start("sh", "-c", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "-", sys.executable, "-c", serve, "80", "81")
try:
    there = ["nsenter", f"--net=/proc/{other.pid}/ns/net"]
    subprocess.run(f"ip link add eth0 type veth peer name eth0 netns {other.pid}".split(), check=True)
    for way, end in (([], 1), (there, 2)):
        setup = f"ip a add 192.0.2.{end}/24 dev eth0; ip a add fd00::{end}/64 dev eth0 nodad; ip link set eth0 up"
        subprocess.run([*way, "sh", "-ec", f"{setup}; ip link set lo up"], check=True)
    for way, patience, port in (([], "60", "80"), (there, "60", "81"), (there, "0.2", "80")):
        subprocess.run([*way, sys.executable, "-c", call, patience, port, "192.0.2.1", "fd00::1"], check=True)
finally:
    for process in (other, server):
        process.kill()
        process.wait()
"""


@needs.program("unshare", "nsenter", "ip")
def test_the_machines_own_address_serves_the_owner_and_other_machines_only_what_is_published(claimed):
    cgroup = next(each.path for each in claimed if each.version == 2)
    with hierarchies._probe(cgroup) as job:
        command = ["unshare", "--net", sys.executable, "-c", TWO_MACHINES, job, SERVE, CALL]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == BOTH + BOTH + NEITHER, result.stderr


# Runs in a network namespace of its own. The server and its caller are both in the job's cgroup.
LINK_LOCAL = """
import os, socket, subprocess, sys
from rota.engines.local.isolation import offset_of
from rota.node.isolation import ports
from rota.node.spool import PortFilter
setup = "ip link add eth0 type veth peer name eth1; ip a add fe80::1/64 dev eth0 nodad"
subprocess.run(["sh", "-ec", f"{setup}; for each in lo eth0 eth1; do ip link set $each up; done"], check=True)
ports.filters.attach(sys.argv[1], PortFilter(0, [], offset_of("sock", "sk_uid")))
with open(f"{sys.argv[1]}/cgroup.procs", "w") as members:
    members.write(str(os.getpid()))
socket.setdefaulttimeout(20)
address = ("fe80::1", 80, 0, socket.if_nametoindex("eth0"))
with socket.create_server(address, family=socket.AF_INET6), socket.socket(socket.AF_INET6) as caller:
    caller.connect(address)
server, caller = (socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) for _ in range(2))
server.bind(address)
caller.connect(address)
caller.send(b"hi")
print(server.recv(9).decode())
"""


@needs.program("unshare", "ip")
def test_a_jobs_processes_reach_each_other_at_a_link_local_address(claimed):
    cgroup = next(each.path for each in claimed if each.version == 2)
    with hierarchies._probe(cgroup) as job:
        command = ["unshare", "--net", sys.executable, "-c", LINK_LOCAL, job]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "hi\n", result.stderr


def test_a_reservation_of_the_last_release_stays_closed_and_can_still_be_entered(released):
    (port,) = free_ports(1)
    released.bob("reserve", "--name", "desk")
    detached = 'setsid "$@" > served 2>&1 < /dev/null & until [ -s served ]; do sleep 0.05; done'
    released.bob("exec", "desk", "--", "sh", "-c", detached, "-", "python3", "-Sc", SERVE, port)
    released.upgrade()
    assert released.bob("exec", "desk", "--", *call(port, 60)).stdout == BOTH
    assert released.carol.execute(*call(port, 0.2)).stdout.startswith("0 ")
