"""A virtual machine with only cgroup v2, and no network. It has BusyBox, the tests' Python and this checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import needs
from tests.support.packages import CHECKOUT

PYTHON = Path(f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}")  # in the machine
KERNEL = os.environ.get("ROTA_TEST_KERNEL")

needed = [
    needs.program("qemu-system-x86_64", "busybox", "mke2fs"),
    pytest.mark.skipif(not KERNEL, reason="needs the path of an x86-64 Linux kernel in ROTA_TEST_KERNEL"),
]

_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin
mkdir -p /proc /sys /dev /run /tmp; chmod 1777 /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t cgroup2 none /sys/fs/cgroup
mkdir /dev/shm; ip link set lo up
for minor in 0 1 2 3; do mknod -m 666 /dev/nvidia$minor c 195 $minor; done
{command}
echo "The command exited with $?."
poweroff -f
"""
_NOT_NEEDED = shutil.ignore_patterns(
    "test", "config-*", "distutils", "ensurepip", "lib2to3", "pydoc_data", "tkinter", "site-packages"
)


class VirtualMachine:
    """The machine's files, and the means to boot it. Beside root it has one account: alice, whose uid is 1000."""

    def __init__(self, folder):
        self._root, self._disk = folder / "root", folder / "disk"
        self._library = self._root / "usr/lib" / PYTHON.name
        shutil.copytree(sysconfig.get_path("stdlib"), self._library, ignore=_NOT_NEEDED)
        shutil.copytree(CHECKOUT / "src/rota", self._library / "rota")
        shutil.copytree(CHECKOUT / "tests", self._root / "tests")
        self.add(Path(sys.executable).resolve(), PYTHON)
        self.add(shutil.which("busybox"), "/bin/busybox")
        (self._root / "usr/bin/python").symlink_to(PYTHON)
        self._write("usr/bin/rota", f"#!{PYTHON}\nfrom rota.cli.main import main\nmain()\n")
        self._write("etc/passwd", "root:x:0:0::/:/bin/sh\nalice:x:1000:1000::/:/bin/sh\n")
        self._write("etc/group", "root:x:0:\nalice:x:1000:\n")
        self._write("etc/hosts", "127.0.0.1 localhost guest\n")

    def add(self, source, path=None):
        """Copy a file from the host into the machine."""
        _copy(source, self._root / Path(path or source).relative_to("/"))

    def add_libraries(self, *names):
        """Copy these Python libraries, and all that they require, from the tests' environment."""
        wanted, found = list(names), {}
        while wanted:
            if (library := metadata.distribution(wanted.pop())).name not in found:
                found[library.name] = library
                required = map(Requirement, library.requires or ())
                wanted += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
        installed = Path(sysconfig.get_path("purelib"))
        for top in {file.parts[0] for library in found.values() for file in library.files} - {"..", "rota"}:
            if (installed / top).is_dir():
                shutil.copytree(installed / top, self._library / top, dirs_exist_ok=True)
            else:
                _copy(installed / top, self._library / top)

    def run(self, command, timeout):
        """Boot the machine, run `command` as root, and return the console's output."""
        self._write("init", _INIT.format(command=command))
        self._add_shared_libraries()
        subprocess.run(["chmod", "-R", "a+rx", self._root], check=True)
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", self._root, self._disk, "1G"], check=True)
        machine = ["-accel", "tcg", "-smp", "2", "-m", "1G", "-nic", "none", "-nographic", "-no-reboot"]
        # Debian's kernel needs no module for NVMe or ext4.
        disk = ["-drive", f"file={self._disk},format=raw,if=none,id=disk,cache=unsafe"]
        disk += ["-device", "nvme,drive=disk,serial=disk"]
        options = "root=/dev/nvme0n1 rootwait rw init=/init hostname=guest console=ttyS0 loglevel=1 panic=-1"
        qemu = ["qemu-system-x86_64", *machine, *disk, "-kernel", KERNEL, "-append", options]
        try:
            console = subprocess.check_output(qemu, stdin=subprocess.DEVNULL, timeout=timeout)
        except subprocess.TimeoutExpired as error:
            console = error.output or b""
        finally:
            shutil.rmtree(self._root)
            self._disk.unlink()
        shown = console.decode(errors="replace").replace("\r", "")
        assert "The command exited with 0." in shown, shown
        return shown

    def _add_shared_libraries(self):
        """Copy what Python and its modules link to. Those that came with a Python, as conda's do, go in /usr/lib."""
        own, programs = Path(sys.base_prefix, "lib"), [Path(sys.executable).resolve(), *self._root.rglob("*.so")]
        variables = os.environ | {"LD_LIBRARY_PATH": str(own)}
        linked = subprocess.run(["ldd", *programs], env=variables, capture_output=True, text=True).stdout
        for path in (Path(os.path.normpath(each)) for each in set(re.findall(r"\s(/\S+) \(0x", linked))):
            if not path.is_relative_to(self._root):
                self.add(path, Path("/usr/lib", path.name) if path.parent == own else path)

    def _write(self, path, text):
        (self._root / path).parent.mkdir(exist_ok=True)
        (self._root / path).write_text(text)


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)
