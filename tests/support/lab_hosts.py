"""A lab's machines, on a network with no route out. Each has its own files, users, processes and sshd. Needs root.

/mnt/lab is the one folder that they all share.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.lab import Caller

_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"
_SERVE_SSH = """
mount -t tmpfs empty /tmp
mount -t tmpfs -o mode=700 empty /root
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends openssh-server sudo
useradd --uid 1500 --create-home --shell /bin/bash --password '*' ops
echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops
install -D --owner ops /dev/stdin ~ops/.ssh/authorized_keys <<<"$1"
service ssh start
"""


class Machine:
    def __init__(self, folder, name, address):
        self.name, self.address = name, address
        command = [Path(__file__).with_name("lab_host.sh"), "outside", folder, name]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, umask=0o022)
        assert self._holder.stdout.readline() == b"ready\n"
        (unshare,) = psutil.Process(self._holder.pid).children()
        (self.init,) = unshare.children()

    @property
    def enter(self):
        """The command prefix that runs a program on this machine, in its cgroups too."""
        groups = [line.split(":") for line in Path(f"/proc/{self.init.pid}/cgroup").read_text().splitlines()]
        own = [f"/sys/fs/cgroup/{kind.removeprefix('name=')}{path}" for _, kind, path in groups if "rota-test" in path]
        join = "".join(f"echo $$ >{folder}/cgroup.procs; " for folder in own)
        return ["sh", "-c", f'{join}exec nsenter --target={self.init.pid} --all "$@"', "sh"]

    def __call__(self, script, *arguments):
        """Run a bash script on this machine as root, and return its output."""
        command = [*self.enter, "bash", "-ec", script, "bash", *map(str, arguments)]
        ran = subprocess.run(command, env={"PATH": _PATH}, input="", capture_output=True, text=True, umask=0o022)
        assert not ran.returncode, f"{self.name}: {script}: {ran.stdout[-2000:]}{ran.stderr}"
        return ran.stdout

    def switch_off(self):
        """End every process on this machine at once."""
        if self._holder.returncode is None:
            self._holder.communicate()


class Someone(Caller):
    """A user of the machine on which Rota's server runs."""

    def __init__(self, desk, home, bin_folder, name):
        super().__init__(home, Path("/"), bin_folder)
        self.name, own = name, home if name == "root" else f"/home/{name}"
        self.env = {"ROTA_HOME": home, "PATH": f"{bin_folder}:{_PATH}", "HOME": own, "USER": name}
        become = ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"]
        self._enter = [*desk.enter, *become, "env", "-C", own]

    def popen(self, *command, **options):
        return super().popen(*self._enter, *command, **options)

    def ssh(self, host, line, **options):
        return self.execute("ssh", "-oBatchMode=yes", host, line, **options)


class LabHosts:
    """The machines, as a context manager. `desk` runs Rota's server, and knows the hosts' names and keys."""

    def __init__(self, folder):
        if os.geteuid() != 0 or not Path(os.environ.get("ROTA_TEST_HOST_PACKAGES", "/"), "Packages").exists():
            pytest.skip("needs root, and Debian's packages under ROTA_TEST_HOST_PACKAGES")
        self._folder, self.shared, self._machines = folder, folder / "shared", {}

    def __enter__(self):
        for name in ("layers", "shared"):
            (self._folder / name).mkdir()
            (self._folder / name).chmod(0o755)
        self.desk = self._switch_on("desk")
        self.desk(f"ip link add lab type bridge; ip address add {self.desk.address}/24 dev lab; ip link set lab up")
        return self

    def __exit__(self, *_):
        for machine in self._machines.values():
            machine.switch_off()

    def __getitem__(self, name):
        return self._machines[name]

    def add_person(self, name, uid):
        """Make an account on `desk` only, and return its public key."""
        self.desk('useradd --uid "$2" --create-home --shell /bin/bash "$1"', name, uid)
        return self.desk(
            """runuser "$1" -c 'ssh-keygen -qt ed25519 -N "" -f ~/.ssh/id_ed25519 >&2; cat ~/.ssh/*.pub'""", name
        )

    def add_hosts(self, names, key):
        """Start hosts with these names. Each has the account `ops`, with sudo, which accepts `key`."""
        hosts = [self._switch_on(name) for name in names]
        for host in hosts:
            pair = ["ip", "link", "add", f"to-{host.name}", "type", "veth", "peer", "eth0", "netns", str(host.init.pid)]
            subprocess.run(["nsenter", f"--target={self.desk.init.pid}", "--net", *pair], check=True)
            self.desk(f"ip link set to-{host.name} master lab up; echo {host.address} {host.name} >>/etc/hosts")
            host(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda host: host(_SERVE_SSH, key), hosts))
        for host in hosts:
            known = f"{host.name} {host('cat /etc/ssh/ssh_host_ed25519_key.pub')}"
            self.desk('echo "$1" >>/etc/ssh/ssh_known_hosts', known)

    def _switch_on(self, name):
        self._machines[name] = Machine(self._folder, name, f"10.88.0.{len(self._machines) + 1}")
        return self._machines[name]
