"""A real Slurm cluster, in network, mount, pid and host name namespaces of its own. Needs root.

It has only a loopback device. Slurm's programs are seen only inside, and the machine's files and users on both sides.
"""

import os
import secrets
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.lab import until

# Slurm's own defaults suit a large site, and make a test wait for minutes.
PROMPT = """
KillWait=2
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
"""
# The variable that names the folder with each release's files. Those of Debian 13 include its C library.
RELEASES = {"22.05": "ROTA_TEST_SLURM", "24.11": "ROTA_TEST_DEBIAN_13"}


class SlurmCluster:
    """The cluster, as a context manager. Its nodes, n1, n2 and so on, are identical and in one partition.

    `folder` must be one that the cluster's users can reach. `accounts` gives each account's users, and turns
    accounting on, even if empty. `settings` is more lines for slurm.conf. By node, `cards` has the type of each GPU
    and `changes` has words for its line, to make it unlike the rest. With `prolog`, each task is told that
    its GPUs are simulated, and sources the file `self.prolog`.
    """

    def __init__(
        self, folder, *, nodes=3, cpus=8, memory_mb=32768, gpus=4, gpu_model="fake", name="test",
        partition="main", accounts=None, settings="", cards=None, changes=None, release=None, prolog=True,
    ):  # fmt: skip
        self.release = release or os.environ.get("ROTA_TEST_SLURM_RELEASE", "22.05")
        self.unpacked = Path(os.environ.get(RELEASES[self.release], "/"), "root" if self.release == "24.11" else "")
        if os.geteuid() != 0 or not os.path.lexists(self.unpacked / "usr/sbin/slurmctld"):
            pytest.skip(f"needs root, and Slurm {self.release} under {RELEASES[self.release]}")
        self.folder, self.nodes = folder, [f"n{number}" for number in range(1, nodes + 1)]
        self.cpus, self.memory_mb, self.gpus, self.gpu_model = cpus, memory_mb, gpus, gpu_model
        self.name, self.partition, self.accounts, self.settings = name, partition, accounts, settings
        self._cards = {node: [gpu_model] * gpus for node in self.nodes} | (cards or {})
        self._changes, self._has_prolog, self.prolog = changes or {}, prolog, folder / "prolog"
        self.env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": str(folder / "slurm.conf")}
        self._munge = folder / "munge.sock"

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        for name in ("dev", "log", "pid", "spool", "state"):
            (self.folder / name).mkdir()
        # The first process lives as long as its input is open. When it ends, the kernel ends all the others.
        self._namespaces = subprocess.Popen(
            ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child", "sh", "-c", "echo; cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            assert self._namespaces.stdout.readline(), "no namespaces could be made"
            (self._init,) = psutil.Process(self._namespaces.pid).children()
            self._prepare()
            self._start_munge()
            self._configure()
            if self.accounts is not None:
                self._start_accounting()
            self._start_slurm()
        except BaseException as error:
            error.add_note(self._log_tails())
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._namespaces.communicate()

    def inside(self, *command, cwd="/"):
        """Return the command line that runs `command` in the cluster. Slurm's commands need `env` too."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--pid", "--uts", f"--wdns={cwd}"]
        return [*enter, *map(str, command)]

    def __call__(self, *command, status=0, **options):
        """Run a command in the cluster as root, and check its exit status. A `status` of None accepts any."""
        streams = {"capture_output": True, "text": True, "input": ""}
        result = subprocess.run(self.inside(*command), env=self.env, timeout=120, **(streams | options))
        assert status in (None, result.returncode), f"{command} exited with {result.returncode}: {result.stderr}"
        return result

    def commands_from_outside(self):
        """Return a folder of Slurm's commands that root can run inside or outside, given SLURM_CONF."""
        folder = self.folder / "outside"
        folder.mkdir(exist_ok=True)
        for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
            enter = f'[ "$(readlink /proc/self/ns/net)" = "{self._network}" ] || enter="{" ".join(self.inside())}"'
            self._write(f"outside/{name}", f'#!/bin/sh\n{enter}\nexec $enter /usr/bin/{name} "$@"\n', 0o755)
        return folder

    @property
    def _network(self):
        return os.readlink(f"/proc/{self._init.pid}/ns/net")

    def cut_power(self):
        """Kill Slurm's daemons and every job's processes at once, once the controller has saved its state."""
        self("scontrol", "shutdown", "slurmctld")
        until(lambda: not self("ss", "-Hltn", "sport", "=", ":6817").stdout)
        daemons = [each for each in self._init.children() if each.name().startswith(("slurmd", "slurmstepd"))]
        doomed = [*daemons, *(child for daemon in daemons for child in daemon.children(recursive=True))]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    end(process)

    def restore_power(self, rebooted=True):
        """Start the daemons again. With `rebooted`, each node says that it has just booted."""
        self._start("slurmctld", "slurmctld", "-D")
        until(lambda: self("ss", "-Hltn", "sport", "=", ":6817").stdout)
        for node in self.nodes:
            self.start_node(node, "-b" if rebooted else "")

    def start_node(self, node, options=""):
        (self.folder / "spool" / node).mkdir(exist_ok=True)
        self._start(node, "unshare", "--uts", "sh", "-c", f"hostname {node}; exec slurmd -D -N {node} {options}")

    def daemon(self, node):
        """Return the pid of a node's slurmd, as seen from outside the cluster."""
        return next(each.pid for each in self._init.children() if each.cmdline() == ["slurmd", "-D", "-N", node])

    def _start(self, name, *command):
        log = shlex.quote(str(self.folder / "log" / f"{name}.out"))
        self("sh", "-c", f'setsid --fork "$@" </dev/null >>{log} 2>&1', "sh", *command)

    def _until_it_works(self, *command):
        until(lambda: self(*command, status=None).returncode == 0)

    def _write(self, name, text, mode=0o644):
        path = self.folder / name
        path.touch(mode)
        path.write_text(text)
        return path

    def _prepare(self):
        if self.unpacked != Path("/"):
            layers = f"{self._links()}:{self.unpacked}/usr:/usr"
            self("mount", "-t", "overlay", "-o", f"lowerdir={layers}", "overlay", "/usr")
        self("mount", "-t", "sysfs", "sysfs", "/sys")  # which hides the machine's cgroups
        self("hostname", "ctl")
        hosts = self._write("hosts", f"127.0.0.1 localhost ctl {' '.join(self.nodes)}\n")
        self("mount", "--bind", hosts, "/etc/hosts")
        self("ip", "link", "set", "lo", "up")
        # Slurm looks names up with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
        self("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

    def _links(self):
        """Return a layer for /usr that keeps this machine's Python, and stands in for Debian's alternatives."""
        links = {"bin/python3": Path("/usr/bin/python3").resolve().name}
        links |= {f"sbin/{each.name.removesuffix('-wlm')}": each.name for each in self.unpacked.glob("usr/sbin/*-wlm")}
        for name, target in links.items():
            (self.folder / "usr" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "usr" / name).symlink_to(target)
        return self.folder / "usr"

    def _start_munge(self):
        key = self._write("munge.key", secrets.token_hex(64), 0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("pid", "seed")]
        self._start(
            "munged", "munged", "--foreground", "--force", f"--key-file={key}", f"--socket={self._munge}", *files
        )
        self._until_it_works("munge", "--no-input", f"--socket={self._munge}")

    @property
    def _authentication(self):
        # A requeued job is held until its credential has expired.
        return f"AuthType=auth/munge\nAuthInfo=socket={self._munge},cred_expire=10\nSlurmUser=root"

    def _configure(self):
        folder = self.folder
        devices = [folder / "dev" / f"gpu{index}" for index in range(max(map(len, self._cards.values())))]
        for device in devices:
            os.mknod(device, 0o20666, os.stat(os.devnull).st_rdev)
        cards = [(node, *card) for node, kinds in self._cards.items() for card in zip(kinds, devices, strict=False)]
        self._write("gres.conf", "".join("NodeName={} Name=gpu Type={} File={}\n".format(*card) for card in cards))
        no_cgroups = (
            "CgroupPlugin=cgroup/v1\nCgroupAutomount=no" if self.release == "22.05" else "CgroupPlugin=disabled"
        )
        self._write("cgroup.conf", f"{no_cgroups}\n")
        self._write("prolog", "")
        prolog = self._write("task-prolog", f"#!/bin/sh\necho export ROTA_SIMULATED_GPUS=1\n. {self.prolog}\n", 0o755)
        size = f"CPUs={self.cpus} Sockets=1 CoresPerSocket={self.cpus} ThreadsPerCore=1 RealMemory={self.memory_mb}"
        nodes = [f"NodeName=DEFAULT {size}"]
        for port, (node, kinds) in enumerate(self._cards.items(), 17001):
            gres = ",".join(f"gpu:{kind}:{kinds.count(kind)}" for kind in dict.fromkeys(kinds))
            words = [
                f"NodeName={node} NodeAddr=127.0.0.1 Port={port}",
                gres and f"Gres={gres}",
                self._changes.get(node),
            ]
            nodes.append(" ".join(filter(None, words)))
        lines = [
            f"ClusterName={self.name}",
            "SlurmctldHost=ctl(127.0.0.1)",
            self._authentication,
            f"StateSaveLocation={folder}/state",
            f"SlurmdSpoolDir={folder}/spool/%n",
            f"SlurmctldPidFile={folder}/pid/slurmctld",
            f"SlurmdPidFile={folder}/pid/%n",
            f"SlurmctldLogFile={folder}/log/slurmctld.log",
            f"SlurmdLogFile={folder}/log/%n.log",
            "MailProg=/bin/true",
            "MpiDefault=none",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            f"TaskProlog={prolog}" if self._has_prolog else "",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_Core_Memory",
            "DefMemPerCPU=1024",
            "SlurmdParameters=config_overrides",
            "ReturnToService=2",
            "GresTypes=gpu",
            *nodes,
            f"PartitionName={self.partition} Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
        ]
        if self.accounts is not None:
            lines += [
                "AccountingStorageType=accounting_storage/slurmdbd",
                "AccountingStorageHost=127.0.0.1",
                f"AccountingStoragePass={self._munge}",
                "AccountingStorageTRES=gres/gpu",
                "AccountingStorageEnforce=associations,limits,qos",
                "AccountingStoreFlags=job_comment",
            ]
        self._write("slurm.conf", "\n".join([*lines, PROMPT, self.settings, ""]))

    def _start_accounting(self):
        folder = self.folder
        database = ["--no-defaults", "--user=root", f"--datadir={folder}/db", f"--tmpdir={folder}"]
        database += ["--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        self("mariadb-install-db", *database, "--skip-test-db")
        self._start("mariadbd", "mariadbd", *database, f"--socket={folder}/db.sock", "--bind-address=127.0.0.1")
        password = secrets.token_hex(12)
        grant = f"grant all on slurm_acct_db.* to slurm@localhost identified by '{password}'"
        self._until_it_works("mariadb", "--no-defaults", f"--socket={folder}/db.sock", "--execute", grant)
        lines = [
            self._authentication,
            "DbdHost=localhost",
            f"PidFile={folder}/pid/slurmdbd",
            f"LogFile={folder}/log/slurmdbd.log",
            "StorageType=accounting_storage/mysql",
            "StorageHost=127.0.0.1",
            "StorageUser=slurm",
            f"StoragePass={password}\n",
        ]
        self._write("slurmdbd.conf", "\n".join(lines), 0o600)
        self._start("slurmdbd", "slurmdbd", "-D")
        self._until_it_works("sacctmgr", "list", "cluster")
        self("sacctmgr", "--immediate", "add", "cluster", self.name)
        for account, users in self.accounts.items():
            self("sacctmgr", "--immediate", "add", "account", account)
            for user in users:
                self("sacctmgr", "--immediate", "add", "user", user, f"account={account}")

    def _start_slurm(self):
        self._start("slurmctld", "slurmctld", "-D", "-c")
        until(lambda: self("ss", "-Hltn", "sport", "=", ":6817").stdout)
        for node in self.nodes:
            self.start_node(node)
        until(lambda: set(self("sinfo", "-hNo", "%t").stdout.split()) == {"idle"})

    def _log_tails(self):
        tails = (f"{log.name}:\n{log.read_text()[-1000:]}" for log in sorted((self.folder / "log").iterdir()))
        return "\n".join(tails)
