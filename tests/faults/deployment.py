"""One shared server on a small disk, with its people, prices, budgets, pools and bucket."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from rota.client.addresses import Address
from rota.client.transport import Transport
from rota.model.errors import Unavailable
from tests.faults import leftovers
from tests.faults.evidence import CPU_PRICE, GPU_PRICE, Person
from tests.support.kubernetes_cluster import PYTHON
from tests.support.lab import Lab, alive, remove_cgroups, until
from tests.support.shared import SHARED

_TEAM, _PLENTY = "team", 10_000_000


class Deployment:
    """`folder` is where jobs start, and where they keep their diary."""

    def __init__(self, backends, database):
        self.backends, self.database = backends, database
        self.home, self.folder, self.log = (
            backends.folder / database / name for name in ("home", "work", "server.log")
        )
        self.root = Lab(self.home, self.folder, backends.bin_folder)
        self.root.fork_server = backends.fork_server
        self.root.env["CONTAINER_HOST"] = "none"
        self.people, self.tokens = [], {}
        self.careless = {}  # the names of those who have the accidents, by what they harm
        self._starting = threading.Lock()

    @contextmanager
    def opened(self):
        self.home.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=384M,nr_inodes=20000", "tmpfs", self.home], check=True)
        try:
            self._set_up()
            yield self
        finally:
            for process in leftovers.processes(self.home, self.people):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            subprocess.run(["umount", "--lazy", self.home], check=True)
            remove_cgroups(self.home)

    def connect(self, name=None):
        """As root by default. It never starts a server."""
        address = Address(home=str(self.home), token=self.tokens[name] if name else None)
        return closing(Transport(address, may_start=False))

    def start(self):
        """Returns once a server is ready, or has failed to start."""
        with self._starting:
            self.backends.fork_server.serve(self.home, self.folder, self.root.env)

    @contextmanager
    def held_down(self):
        """Kills the server, and lets none start meanwhile."""
        with self._starting:
            if pid := self.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                until(lambda: not alive(pid))
            yield

    def answers(self):
        with self.connect() as server, suppress(Unavailable):
            return server.call("GET", "/server", None, {}, repeatable=False)

    @property
    def pid(self):
        """The server's, from when it has its lock, which is before it answers."""
        lock = (self.home / "server.lock").stat()
        file = f"{os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino}"
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        return next((int(words[4]) for words in locks if words[5] == file), None)

    def _set_up(self):
        (self.folder / "locks").mkdir(parents=True)
        (self.folder / "diary").touch()
        for name in ("locks", "diary"):
            (self.folder / name).chmod(0o777)
        shutil.copy(Path(__file__).with_name("job.sh"), self.folder)
        (self.home / "server.log").symlink_to(self.log)  # so that a full disk hides no error
        self.root.configure(SHARED)
        if self.database == "postgres":
            self.backends.postgres.start()
            self.root.env["ROTA_DATABASE_URL"] = self.backends.postgres.new_database()
        self._add_people()
        self._add_pools()
        self.bucket = self.backends.minio.new_bucket().add_to(self.root)

    def _add_people(self):
        root, (poor, limited, *others) = self.root, self.backends.users
        # Ten hours on two GPUs hold less than 900 credits, and on three they hold more.
        self.people = [
            Person(poor.pw_name, poor.pw_uid, granted=900, most_gpus=2, time="10h"),
            Person(limited.pw_name, limited.pw_uid, granted=_PLENTY, most_gpus=2),
            *(Person(each.pw_name, each.pw_uid, team=_TEAM, granted=_PLENTY) for each in others[:2]),
            *(Person(each.pw_name, each.pw_uid) for each in others[2:]),
        ]
        root("team", "add", _TEAM)
        root("credits", "grant", "--team", _TEAM, _PLENTY)
        for person in self.people:
            root("user", "add", person.name, *(["--team", person.team] if person.team else []))
            self.tokens[person.name] = root("token", "create", "--user", person.name).stdout.strip()
            with self.connect(person.name) as server:
                server.post("/volumes", {"name": person.name, "size": "16M"})
            if person.granted and not person.team:
                root("credits", "grant", "--user", person.name, person.granted)
        root("limits", "set", "--user", limited.pw_name, "gpueq=2")
        for harm, user in self.backends.careless.items():
            self.careless[harm] = user.pw_name
            root("user", "add", user.pw_name)
            self.tokens[user.pw_name] = root("token", "create", "--user", user.pw_name).stdout.strip()

    def _add_pools(self):
        prices, shared = (f"price.gpu={GPU_PRICE}", f"price.cpu={CPU_PRICE}"), f"shared={self.folder}"
        self.root("pool", "set", "local", *prices)
        if self.backends.slurm:
            keys = "host=cluster", f"contact={self.people[1].name}", "poll=3s", f"folder=~/{self.database}"
            self.root("pool", "add", "slurm", "--engine", "slurm", *keys, shared, *prices)
        if self.backends.kubernetes:
            keys = f"kubeconfig={self.backends.kubernetes_relay.kubeconfig}", f"image={PYTHON}"
            self.root("pool", "add", "kubernetes", "--engine", "kubernetes", *keys, shared, *prices)
