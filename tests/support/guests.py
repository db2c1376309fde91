"""Whole Debian 13 machines under QEMU, with systemd, logind and sshd, and no route out. debian_13.sh builds their disk.

The people are admin, who may sudo, alice and bob, who are in the group lab, and carol. This checkout is in
/srv/checkout, and /srv/venv/bin/rota runs it. apt and pip work from the disk.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.lab import until
from tests.support.packages import CHECKOUT, copy_source
from tests.support.released import extract_release

DEBIAN = Path(os.environ.get("ROTA_TEST_DEBIAN_13", "/nonexistent"))
TIMEOUT = 1800  # for any one step, since emulation on a busy machine is very slow

needed = [
    needs.root,
    needs.program("qemu-system-x86_64", "qemu-img", "mke2fs", "ssh", "setpriv", "gcc"),
    pytest.mark.skipif(not DEBIAN.exists(), reason="needs the folder of debian_13.sh in ROTA_TEST_DEBIAN_13"),
    pytest.mark.timeout(2 * TIMEOUT),
]

# `rota server install`, with a copy of its own virtual environment in place of pip's work, which would take minutes.
_QUICK_INSTALL = """
import shutil, sys
from rota.cli.main import main
from {package}.releases import Release

def build(release, *arguments, **options):
    shutil.copytree(sys.prefix, release.folder, symlinks=True)
    release.command.write_text(release.command.read_text().replace("/srv/venv", str(release.folder)))

Release.build = build
main()
"""
_CHEAP_TO_EMULATE = "mitigations=off norandmaps nokaslr init_on_alloc=0 audit=0 cryptomgr.notests"
_PATIENCE = f"systemd.default_device_timeout_sec={TIMEOUT} systemd.default_timeout_start_sec={TIMEOUT}"
_SSH_OPTIONS = (
    *("BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error"),
    "KexAlgorithms=curve25519-sha256",  # the cheapest to emulate
)


def build_checkout_disk(folder):
    """Make the disk that guests mount on /srv/checkout, and return its path. The source on it is compiled."""
    files, disk = copy_source(folder / "files"), folder / "checkout"
    shutil.copytree(CHECKOUT / "tests", files / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    _compile(files, "/srv/checkout")
    subprocess.run(["chmod", "-R", "a+rX", files], check=True)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", files, disk, "256M"], check=True, capture_output=True)
    shutil.rmtree(files)
    return disk


def _compile(checkout, path_in_guest):
    """Compile a checkout's source with the guests' Python, which runs here without emulation."""
    root, libraries = DEBIAN / "root", DEBIAN / "root/usr/lib/x86_64-linux-gnu"
    python = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / "usr/bin/python3.13"]
    compile_all = ["-m", "compileall", "-q", "-s", checkout, "-p", path_in_guest, checkout / "src"]
    subprocess.run([*python, *compile_all], env={"PYTHONHOME": root / "usr"}, check=True)


@contextmanager
def booted(folder, checkout_disk, count=1):
    """Boot one or two new guests, gpu1 and gpu2, which can reach each other by those names. Yield them as a list."""
    with ExitStack() as stack:
        cable = [stack.enter_context(end) for end in socket.socketpair(type=socket.SOCK_DGRAM)]
        guests = [Guest(folder, checkout_disk, number + 1, cable[number]) for number in range(count)]
        for guest in guests:
            stack.callback(guest.destroy)
            guest.power_on()
        for guest in guests:
            guest.wait_for_boot()
        yield guests


class Guest:
    """One machine. Its disk lasts through shutdowns and power cuts. `console` is the file of its console's output."""

    def __init__(self, folder, checkout_disk, number, cable):
        self.name, self.port = f"gpu{number}", None
        self.console = folder / f"{self.name}.console"
        self._disk, self._checkout_disk = folder / f"{self.name}.disk", checkout_disk
        self._number, self._cable = number, cable
        self._qemu = self._root_login = None
        self._control_socket = folder / f"{self.name}.ssh"
        overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", DEBIAN / "disk", self._disk]
        subprocess.run(overlay, check=True)

    def run(self, script, user="root", status=0, stdin=""):
        """Run a shell script, check its exit status unless `status` is None, and return the finished process.

        For anyone but root this is a login of its own, through PAM and logind, and then a logout.
        """
        print(time.strftime("%X"), f"{user}@{self.name}:", script.strip()[:200], flush=True)  # for a failure's report
        with self.start(script, user) as process:
            try:
                out, err = process.communicate(stdin, timeout=TIMEOUT)
            finally:
                process.kill()
        assert status in (None, process.returncode), f"{script} exited with {process.returncode}: {out}{err}"
        return subprocess.CompletedProcess(script, process.returncode, out, err)

    def start(self, script, user="root"):
        """Start a shell script, and return the ssh process. With `cat`, the login lasts until its input is closed."""
        shared = ["-S", self._control_socket.name] if user == "root" else []
        return self._ssh(*shared, f"{user}@127.0.0.1", f"set -e; export SYSTEMD_BUS_TIMEOUT={TIMEOUT}; {script}")

    def __call__(self, script, user="root", **options):
        """Like `run`, but return only what the script printed, stripped."""
        return self.run(script, user, **options).stdout.strip()

    def json(self, script, user="root", **options):
        return json.loads(self(script, user, **options))

    def write(self, path, text, mode=0o644):
        self.run(f"install -D -m {mode:o} /dev/stdin {shlex.quote(path)}", stdin=text)

    def put(self, source, folder):
        """Copy the files in a folder of the host's into a folder of the guest's."""
        with subprocess.Popen(["tar", "--create", "--directory", source, "."], stdout=subprocess.PIPE) as tar:
            unpack = f"mkdir -p {folder} && tar --extract --no-same-owner --no-overwrite-dir --directory {folder}"
            with self._ssh("-S", self._control_socket.name, "root@127.0.0.1", unpack, stdin=tar.stdout) as ssh:
                _, err = ssh.communicate(timeout=TIMEOUT)
        assert ssh.returncode == 0, err

    def until(self, script):
        """Wait until a script succeeds as root, and return what it printed."""
        return self(f"until sh -ec {shlex.quote(script)} >/run/until.$$; do sleep 0.5; done; cat /run/until.$$")

    def add_gpus(self, count=2):
        """Install a stand-in for NVIDIA's driver. Opening one of its cards gives ENXIO if allowed, and EPERM if not."""
        folder = self.console.with_suffix(".driver")
        folder.mkdir()
        source = Path(__file__).with_name("nvml_stub.c")
        gcc = ["gcc", "-shared", "-fPIC", '-DSTATE="/etc/nvml-stub"', source, "-o", folder / "libnvidia-ml.so.1"]
        subprocess.run(gcc, check=True, umask=0o022)
        self.put(folder, "/usr/lib/x86_64-linux-gnu")
        uuid = f"GPU-00000000-0000-0000-0000-0000000000{self._number}"
        cards = (f"card {uuid}{n} 0 {n} {n} 0 0 {24564 << 20} 0 0 NVIDIA GeForce RTX 4090\n" for n in range(count))
        self.write("/etc/nvml-stub", "driver 590 0\n" + "".join(cards))
        self.write("/etc/tmpfiles.d/gpus.conf", "".join(f"c /dev/nvidia{n} 666 - - - 195:{n}\n" for n in range(count)))
        self.run("systemd-tmpfiles --create gpus.conf")

    def install_rota(self, options="--group lab", **run_options):
        """Run `rota server install` as admin, all of it but pip, and return the finished process."""
        self.write("/srv/quick-install.py", _QUICK_INSTALL.format(package="rota.install"))
        script = f"sudo /srv/venv/bin/python /srv/quick-install.py server install --from /srv/checkout {options}"
        return self.run(script, "admin", **run_options)

    def install_last_release(self):
        """Like `install_rota`, but for the last release."""
        source = extract_release(self.console.with_suffix(".released"))
        _compile(source, "/srv/released")
        self.put(source, "/srv/released")
        self.write("/srv/quick-install.py", _QUICK_INSTALL.format(package="rota.installation"))
        self.run("""
            chmod -R a+rX /srv/released; cp -a /srv/venv /srv/released/venv; cd /srv/released
            sed -i s/checkout/released/ venv/lib/*/site-packages/rota.pth
            venv/bin/python /srv/quick-install.py server install --from /srv/released --group lab
        """)

    def forward(self, host_socket, guest_socket):
        """Make a Unix socket on the host that leads to one of the guest's, as root, until the machine is next off."""
        host_socket.unlink(missing_ok=True)
        request = "-S", self._control_socket.name, "-O", "forward", "-L", f"{host_socket}:{guest_socket}"
        with self._ssh(*request, "root@127.0.0.1") as ssh:
            _, err = ssh.communicate(timeout=TIMEOUT)
        assert ssh.returncode == 0, err

    def power_on(self):
        """Start the machine, and return at once. `port` is then where its sshd will answer, on 127.0.0.1."""
        kernel = f"root=/dev/vda rw console=ttyS0 quiet systemd.show_status=1 {_CHEAP_TO_EMULATE}"
        options = {
            "-accel": ["tcg,thread=multi,tb-size=512"],
            "-cpu": ["qemu64,+sse4.2,+ssse3,+popcnt"],
            "-smp": ["2"],
            "-m": ["3G"],
            "-kernel": [DEBIAN / "vmlinuz"],
            "-initrd": [DEBIAN / "initrd"],
            "-append": [f"{kernel} systemd.hostname={self.name} {_PATIENCE}"],
            "-chardev": [f"file,id=console,path={self.console},append=on"],
            "-serial": ["chardev:console"],
            "-drive": [
                f"file={self._disk},format=qcow2,if=virtio,cache=unsafe",
                f"file={self._checkout_disk},format=raw,if=virtio,readonly=on",
            ],
            "-netdev": [
                "user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:0-:22",
                f"socket,id=cable,fd={self._cable.fileno()}",
            ],
            "-device": [
                "virtio-rng-pci",
                "virtio-net-pci,netdev=ssh,mac=52:54:00:00:02:15,romfile=",
                f"virtio-net-pci,netdev=cable,mac=52:54:00:09:00:0{self._number},romfile=",
            ],
            "-display": ["none"],
            "-monitor": ["stdio"],
        }
        words = [word for option, values in options.items() for value in values for word in (option, value)]
        command = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", "-nodefaults", "-no-reboot", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._qemu = subprocess.Popen(command, pass_fds=[self._cable.fileno()], **pipes)
        print("info usernet", file=self._qemu.stdin, flush=True)
        forward = next(line for line in self._qemu.stdout if "HOST_FORWARD" in line)
        self.port = int(re.search(r"127\.0\.0\.1 +(\d+)", forward)[1])

    def wait_for_boot(self):
        """Wait until sshd answers, and open the one login that all of root's commands share."""

        def logged_in():
            assert self._qemu.poll() is None, self.console.read_text(errors="replace")
            if not self._root_login or self._root_login.poll() is not None:
                self._close_root_login()
                self._root_login = self._ssh("-MNS", self._control_socket.name, "-oConnectTimeout=20", "root@127.0.0.1")
            return self._control_socket.exists()

        until(logged_in, TIMEOUT)

    def boot(self):
        self.power_on()
        self.wait_for_boot()

    def booted_at(self):
        """Return when this boot began, by the guest's clock."""
        return int(self("sed -n 's/^btime //p' /proc/stat"))

    def shut_down(self):
        """Shut down cleanly, and wait until the machine is off."""
        self.run("systemctl poweroff", status=None)  # the connection may end first
        self._qemu.wait(TIMEOUT)
        self.pull_plug()

    def reboot(self):
        self.shut_down()
        self.boot()

    def pull_plug(self):
        """Cut the power. What the guest has not written to its disk is lost, as its page cache is in QEMU's memory."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.communicate()
            self._qemu = None
        self._close_root_login()

    def destroy(self):
        self.pull_plug()
        self._disk.unlink()

    def _close_root_login(self):
        if self._root_login:
            self._root_login.kill()
            self._root_login.communicate()
            self._root_login = None
        self._control_socket.unlink(missing_ok=True)

    def _ssh(self, *arguments, stdin=subprocess.PIPE):
        options = (f"-o{option}" for option in _SSH_OPTIONS)
        command = ["ssh", "-F", "none", "-i", DEBIAN / "key", "-p", str(self.port), *options, *arguments]
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # In the socket's folder, because its whole path may be too long for a socket.
        return subprocess.Popen(command, cwd=self._control_socket.parent, text=True, errors="replace", **pipes)
