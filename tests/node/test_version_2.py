"""Rota on a kernel with only cgroup v2, which a host on version 1 can have only in a virtual machine."""

import json
import re

import pytest

from tests.support import needs, virtual_machine
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import Lab
from tests.support.virtual_machine import VirtualMachine

pytestmark = virtual_machine.needed


@pytest.mark.slow
@needs.program("gcc")
@pytest.mark.timeout(3600)
def test_a_whole_server_confines_its_jobs_with_only_cgroup_v2(tmp_path):
    machine = VirtualMachine(tmp_path)
    machine.add_libraries("rota", "pytest")
    Driver(Lab(tmp_path, tmp_path / "work"), rtx4090s(4)[1:3])  # with the files 3 and 1
    machine.add(tmp_path / "driver/state")
    machine.add(tmp_path / "driver/libnvidia-ml.so.1", "/usr/lib/libnvidia-ml.so.1")
    command = "python -m pytest --noconftest --color=no --tb=short -v tests/node/guest_servers.py"
    print(machine.run(command, timeout=3500))


@pytest.mark.timeout(600)
def test_limits_hold_on_a_machine_with_only_cgroup_v2(tmp_path):
    """Supervisors alone, since a server takes long to start on an emulated processor."""
    console = VirtualMachine(tmp_path).run("python -m tests.node.guest", timeout=570)
    found = {name: json.loads(text) for name, text in re.findall(r"found (\w+) (\{.*\})", console)}
    assert list(found) == ["stock", "partial", "root", "delegated", "crowded", "threaded"], console
    stock, partial, root, delegated, crowded, threaded = found.values()

    assert root["controllers"] == ["memory", "pids", "cpuset", "devices"]
    assert delegated["controllers"] == ["memory", "pids", "cpuset"]
    assert (root["closes_ports"], delegated["closes_ports"]) == (True, False)
    for server in (root, delegated):
        assert server["memory"][0] == "out_of_memory"
        assert 24 << 20 < server["peak of memory"] <= 33 << 20
        assert server["ports"] == ["exited", "hi\n"]
        assert server["processes"][1].split()[-1] == "7", "one of its eight is the shell"
        assert server["cores"] == ["exited", "1\n"]
        assert server["left"] == ["supervisors"]
    errors = [line.rpartition(": ")[2] for line in root["devices"][1].splitlines()]
    assert errors == ["Operation not permitted", "No such device or address", "Operation not permitted"]

    # The cgroup above is not Rota's, so a controller that is off there stays off, and `doctor` says how to get it.
    for server in (stock, partial):
        assert server["above"] == ["memory", "pids"]
        assert server["controllers"][:2] == ["memory", "pids"]
    switch = "Run `echo +cpuset > /sys/fs/cgroup/cgroup.subtree_control`, then restart the server."
    assert (stock["hints"], root["hints"]) == ({"CPUs": switch}, {})
    assert "Delegate=cpuset" in partial["hints"]["CPUs"]

    # A server that sits in the very cgroup it was given, as in a container, gets no controllers but runs its jobs.
    for server in (crowded, threaded):
        assert server["controllers"] == []
        assert "loginctl enable-linger" in server["hints"]["Memory"]
    assert threaded["cores"] == ["exited", "2\n"]
