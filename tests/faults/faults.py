"""What goes wrong. Each fault lasts for as long as its `with`, and gives whether it found anything to strike."""

import json
import os
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.lab import alive, until

_HOUR, _DAY = 3600, 86400


class Faults:
    def __init__(self, deployment, evidence):
        self._deployment, self._backends, self._evidence = deployment, deployment.backends, evidence

    def besides_kills(self):
        """Each has a thread and a generator of its own, so they overlap one another and the server's kills."""
        possible = {
            self.supervisor_killed: True,
            self.disk_full: True,
            self.clock_stepped: True,
            self.s3_stopped: True,
            self.postgres_stopped: self._deployment.database == "postgres",
            self.slurm_cut_off: self._backends.slurm,
            self.kubernetes_cut_off: self._backends.kubernetes,
        }
        return [fault for fault, applies in possible.items() if applies]

    def kill_server(self, chance):
        """Most die young, some while they start, and a few live long enough to finish slow work."""
        until(lambda: self._deployment.pid)
        if (luck := chance.random()) < 0.15:
            time.sleep(chance.uniform(0, 0.1))
        else:
            until(self._deployment.answers, timeout=300)
            time.sleep(chance.uniform(0, 1) if luck < 0.93 else 5)
        if pid := self._deployment.pid:  # one that has no database leaves by itself
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self._evidence.faults["server_killed"] += 1
            until(lambda: not alive(pid))

    @contextmanager
    def supervisor_killed(self, chance):
        struck = False
        with suppress(IndexError, psutil.NoSuchProcess):
            victim = psutil.Process(chance.choice(sorted(self._supervisors().values())))
            if any(word.startswith(str(self._deployment.home)) for word in victim.cmdline()):
                victim.suspend()  # so that it is known just what it had in hand
                self._evidence.orphaned |= {name for name, pid in self._supervisors().items() if pid == victim.pid}
                victim.kill()
                struck = True
        yield struck

    @contextmanager
    def disk_full(self, _):
        filler = self._deployment.home / "filler"
        try:
            for _ in range(5):  # the server gives up its reserve in parts
                with suppress(OSError), filler.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(1 << 20))
                time.sleep(0.1)
            yield True
        finally:
            filler.unlink(missing_ok=True)

    @contextmanager
    def clock_stepped(self, chance):
        self._backends.clock.set(chance.choice([-1, 1]) * chance.choice([_HOUR, _DAY, 35 * _DAY]))
        try:
            yield True
        finally:
            self._backends.clock.set(0)

    @contextmanager
    def s3_stopped(self, _):
        with self._backends.minio.down():
            yield True

    @contextmanager
    def postgres_stopped(self, chance):
        postgres = self._backends.postgres
        if chance.random() < 0.3:
            with postgres.frozen():
                yield True
            return
        postgres.crash()
        try:
            yield True
        finally:
            postgres.start()

    @contextmanager
    def slurm_cut_off(self, _):
        self._backends.ssh.open = False
        self._backends.ssh.cut()
        try:
            yield True
        finally:
            self._backends.ssh.open = True

    @contextmanager
    def kubernetes_cut_off(self, _):
        with self._backends.kubernetes_relay.cut():
            yield True

    def _supervisors(self):
        """The pid for each local attempt that has no outcome yet."""
        found = {}
        for path in self._deployment.home.glob("spool/*/status"):
            with suppress(OSError, ValueError):
                if (status := json.loads(path.read_text()))["pid"] and not status["cause"]:
                    found[path.parent.name] = status["pid"]
        return found
