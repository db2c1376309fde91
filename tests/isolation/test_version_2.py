"""Real supervisors on a kernel with only cgroup v2, which a host on version 1 can have only in a virtual machine."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import rota
from tests.support import needs

PYTHON = Path("/usr/bin/python3")
KERNEL = os.environ.get("ROTA_TEST_KERNEL")
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev; mkdir -m 1777 /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t cgroup2 none /sys/fs/cgroup
for minor in 0 1 2; do mknod -m 666 /dev/nvidia$minor c 195 $minor; done
/usr/bin/python3 /guest.py
poweroff -f
"""


def make_initramfs(folder):
    """BusyBox, the system's Python and this checkout."""
    root = folder / "root"
    library = Path("/usr/lib", PYTHON.resolve().name)
    left_out = shutil.ignore_patterns("test", "config-*", "distutils", "ensurepip", "lib2to3", "pydoc_data", "tkinter")
    shutil.copytree(library, root / library.relative_to("/"), ignore=left_out)
    shutil.copytree(Path(rota.__file__).parent, root / "rota")
    programs = {PYTHON: PYTHON, Path("/bin/busybox"): shutil.which("busybox")}
    modules = [each for name in ("_ctypes", "_hashlib") for each in library.glob(f"lib-dynload/{name}.*")]
    linked = subprocess.run(["ldd", *programs.values(), *modules], capture_output=True, text=True, check=False).stdout
    files = {Path(each): each for each in re.findall(r"(/\S+) \(0x", linked)}
    for path, source in (programs | files | {Path("/guest.py"): Path(__file__).with_name("guest.py")}).items():
        (root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / path.relative_to("/"))
    (root / "init").write_text(INIT)
    pack = "chmod -R a+rx . && find . | busybox cpio -o -H newc > ../initramfs"
    subprocess.run(pack, shell=True, cwd=root, check=True, capture_output=True)
    return folder / "initramfs"


@needs.program("qemu-system-x86_64", "busybox", str(PYTHON))
@pytest.mark.skipif(not KERNEL, reason="needs the path of an x86-64 Linux kernel in ROTA_TEST_KERNEL")
@pytest.mark.timeout(600)
def test_limits_hold_on_a_machine_with_only_cgroup_v2(tmp_path):
    machine = ["-accel", "tcg", "-smp", "2", "-m", "512", "-nic", "none", "-nographic", "-no-reboot"]
    boot = ["-kernel", KERNEL, "-initrd", make_initramfs(tmp_path), "-append", "console=ttyS0 loglevel=1 panic=-1"]
    command = ["qemu-system-x86_64", *machine, *boot]
    console = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, errors="replace", timeout=570)
    found = {name: json.loads(text) for name, text in re.findall(r"found (\w+) (\{.*\})", console)}
    assert list(found) == ["stock", "partial", "root", "delegated", "crowded", "threaded"], console
    stock, partial, root, delegated, crowded, threaded = found.values()

    assert root["controllers"] == ["memory", "pids", "cpuset", "devices"]
    assert delegated["controllers"] == ["memory", "pids", "cpuset"]
    assert (root["closes_ports"], delegated["closes_ports"]) == (True, False)
    for server in (root, delegated):
        assert server["memory"][0] == "out_of_memory"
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
    assert (stock["mends"], root["mends"]) == ({"CPUs": switch}, {})
    assert "Delegate=cpuset" in partial["mends"]["CPUs"]

    # A server that sits in the very cgroup it was given, as in a container, gets no controllers but runs its jobs.
    for server in (crowded, threaded):
        assert server["controllers"] == []
        assert "systemd-run" in server["mends"]["Memory"]
    assert threaded["cores"] == ["exited", "2\n"]
