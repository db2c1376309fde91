"""A container's own processes, network and system calls. Every server here is on a network of the test's own."""

import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import machines, needs
from tests.support.containers import BUSYBOX, PYTHON
from tests.support.lab import until
from tests.support.networks import MACHINE, Network
from tests.support.ssh_client import tunnel

pytestmark = [machines.needed, needs.program("slirp4netns", "ip", "nsenter", "busybox")]

SERVE = "mkdir /tmp/www; id -un > /tmp/www/index.html; httpd -h /tmp/www -p 127.0.0.1:8888; httpd -h /tmp/www -p 6006"
FETCH_OUTSIDE = ("wget", "-qO-", "http://outside.test")
OPEN_TUN = "mount -t tmpfs -o mode=755 tun /dev/net; mknod -m 666 /dev/net/tun c 10 200"

TRY_CALLS = """
import ctypes, errno, os, subprocess, threading
libc = ctypes.CDLL(None, use_errno=True)
print(libc.unshare(0x10000000), errno.errorcode[ctypes.get_errno()])
threading.Thread(target=subprocess.run, args=(["grep", "Seccomp:", "/proc/self/status"],)).start()
"""
# As torchrun's workers do, with its own variables and with the host name that gloo uses.
MEET = """
import os, socket, time
for at, host in enumerate([os.environ["PET_MASTER_ADDR"], socket.gethostname(), socket.getfqdn()]):
    address = socket.gethostbyname(host), int(os.environ["PET_MASTER_PORT"]) + at
    if os.environ["SLURM_PROCID"] == "0":
        print(socket.create_server(address).accept()[0].recv(9).decode())
    else:
        while (worker := socket.socket()).connect_ex(address):
            time.sleep(0.05)
        worker.sendall(b"met")
"""


@pytest.fixture(scope="module")
def network():
    with Network() as made:
        yield made


def forwarded(caller, name, port):
    with tunnel(caller, "forward", name, port) as opened:
        return fetch([], f"http://127.0.0.1:{opened['port']}").strip()


def fetch(prefix, url):
    return subprocess.run([*prefix, "busybox", "wget", "-Y", "off", "-qO-", url], capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", ["podman", "old_podman", "docker"])
def test_two_people_use_the_same_ports_reach_the_outside_and_see_nothing_of_each_other(network, request, name):
    daemon, shared = request.getfixturevalue(name), request.getfixturevalue("shared")
    network.serve(daemon.serve(shared))
    people = shared.bob, shared.carol
    for person in people:
        person("deploy", "box", "--image", BUSYBOX)
        person("exec", "box", "--", "sh", "-ec", f"{SERVE}; echo > /dev/shm/$(id -un)")
    shared.kill_server()
    network.serve(shared)
    for person in people:
        assert [forwarded(person, "box", port) for port in (8888, 6006)] == [person.name] * 2
        assert person("exec", "box", "--", *FETCH_OUTSIDE).stdout == "from outside"
        script = "stat -c %u /proc/[0-9]*/cmdline 2>/dev/null | sort -u; ls /dev/shm; ls /sys/class/net; pidof httpd"
        *seen, servers = person("exec", "box", "--", "sh", "-c", script).stdout.splitlines()
        assert [each for each in seen if each not in ("sit0", "tunl0")] == [
            *("0", str(person.user.pw_uid)),
            *(person.name, "eth0", "lo"),
        ]
        assert len(servers.split()) == 2
    assert not fetch(network.on_machine, "http://127.0.0.1:6006")
    for person in people:
        person("retire", "box")


def test_a_published_port_is_open_to_other_machines_and_has_one_holder(network, podman, shared):
    bob = network.serve(podman.serve(shared)).bob
    bob("deploy", "box", "--image", BUSYBOX, "--publish", 6006)
    bob("exec", "box", "--", "sh", "-ec", SERVE)
    assert fetch(network.outside, f"http://{MACHINE}:6006") == f"{bob.name}\n"
    second = shared.carol("run", "--image", BUSYBOX, "--publish", 6006, "--", "true", status=125)
    assert "port 6006 cannot be published" in second.stderr
    bob("retire", "box")
    shared.carol("run", "--image", BUSYBOX, "--publish", 6006, "--", "true")


def test_a_container_gets_its_network_back_if_slirp4netns_dies(network, podman, lab):
    run = int(network.serve(podman.serve(lab))("deploy", "box", "--image", BUSYBOX).stdout)
    lab("exec", "box", "--", "true")
    (helper,) = (each for each in psutil.Process(lab.supervisor(run)).children() if each.name() == "slirp4netns")
    helper.kill()
    until(lambda: not helper.is_running())
    assert lab("exec", "box", "--", *FETCH_OUTSIDE).stdout == "from outside"


def test_a_process_with_the_rights_of_slirp4netns_cannot_trace_the_containers_init(network, podman, shared):
    run = int(network.serve(podman.serve(shared)).bob("deploy", "box", "--image", BUSYBOX).stdout)
    below = psutil.Process(shared.supervisor(run)).children()
    (init,) = (each.pid for each in below if re.search(r"NSpid:.*\t1\n", Path(f"/proc/{each.pid}/status").read_text()))
    command = ["nsenter", f"--target={init}", "--user", "ls", f"/proc/{init}/root/"]
    assert f"/proc/{init}/root/': Permission denied" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_jobs_orphans_are_warned_and_waited_for(podman, lab):
    podman.serve(lab)
    orphan = "trap 'echo warned; exit' TERM; touch /tmp/ready; while :; do sleep 600 & wait; done"
    script = f'(sh -c "{orphan}" &); until [ -e /tmp/ready ]; do sleep 0.05; done'
    assert lab("run", "--image", BUSYBOX, "--", "sh", "-c", script).stdout == "warned\n"


def test_the_seccomp_filter_refuses_namespaces_but_not_threads_or_processes(daemon, shared):
    seen = daemon.serve(shared).bob("run", "--image", PYTHON, "--", "python3", "-uc", TRY_CALLS).stdout
    assert seen.split() == ["-1", "EPERM", "Seccomp:", "2"]


def test_a_jobs_tasks_meet_at_the_rendezvous_and_by_the_host_name(network, podman, lab):
    network.serve(podman.serve(lab))
    assert lab("run", "--image", PYTHON, "--cpus", 2, "--", "srun", "-n2", "python3", "-c", MEET).stdout == "met\n" * 3


def test_a_rootless_container_has_its_own_network_too(network, rootless_podman, rootless):
    network.serve(rootless_podman.serve(rootless), OPEN_TUN)
    rootless("deploy", "box", "--image", BUSYBOX, "--publish", 6006)
    rootless("exec", "box", "--", "sh", "-ec", SERVE)
    assert rootless("exec", "box", "--", *FETCH_OUTSIDE).stdout == "from outside"
    assert forwarded(rootless, "box", 8888) == fetch(network.outside, f"http://{MACHINE}:6006").strip() != ""
    assert not fetch(network.on_machine, "http://127.0.0.1:8888")
    rootless("retire", "box")


def test_without_slirp4netns_containers_share_the_machines_network_and_doctor_says_so(network, podman, lab):
    network.serve(podman.serve(lab), "for each in $(which -a slirp4netns); do mount --bind /dev/null $each; done")
    assert "wire" in lab("run", "--image", BUSYBOX, "--", "ip", "link").stdout
    (check,) = (each for each in lab.json("doctor", status=None) if each["name"] == "Container network")
    assert "Install the package slirp4netns" in check["mend"]


def test_a_container_that_the_last_release_left_running_is_adopted(podman, released):
    bob = podman.serve(released).bob
    bob("deploy", "box", "--image", BUSYBOX)
    bob("exec", "box", "--", "sh", "-c", "echo kept > /tmp/file")
    released.upgrade()
    assert bob("exec", "box", "--", "cat", "/tmp/file").stdout == "kept\n"
    bob("container", "stop", "box")
    bob("container", "start", "box")
    script = "cat /tmp/file; grep Seccomp: /proc/self/status"
    assert bob("exec", "box", "--", "sh", "-c", script).stdout.split() == ["kept", "Seccomp:", "2"]
    bob("retire", "box")
    until(lambda: not podman.containers(released))
