"""What a mounted bucket and a copied one have in common."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from typing import IO, Any, Sequence

from rota.node import processes
from rota.node.buckets import plans
from rota.node.buckets.plans import BucketPlan
from rota.node.spool import Identity

_NO_GROUP = 65534


class Failed(Exception):
    """Says why, as the end of a sentence."""


class Source(ABC):
    def __init__(self, plan: BucketPlan, number: int) -> None:
        self.order, self.place = plan.orders[number], plan.place(number)
        self._plan, self._number = plan, number
        self.trouble = ""  # with sending what was written
        self.unsent = 0  # files
        self.remarks: list[str] = []  # for the job's log, once it is drained

    @abstractmethod
    def open(self) -> None:
        """When this returns, the bucket is at its place."""

    def tend(self) -> None:  # noqa: B027
        """Called now and then while the job runs. Raises Failed if the job can no longer reach the bucket."""

    @abstractmethod
    def drain(self) -> bool:
        """One step. True once the store has all that was written, whichever carrier opened it."""

    @abstractmethod
    def remove(self) -> None:
        """Only once it is drained."""

    @property
    @abstractmethod
    def keeps_in(self) -> str:
        """The folder that has what is unsent."""

    def _private(self, suffix: str) -> str:
        return f"{self._plan.private}/{self._number}{suffix}"

    @property
    def _program(self) -> str:
        if found := next(filter(None, map(shutil.which, self._plan.programs)), None):
            return os.path.realpath(found)
        raise Failed(f"rclone is not on this node. Put it on the PATH, or at {self._plan.programs[0]}")

    def _start(
        self, config: IO[bytes], words: Sequence[str], user: Identity | None = None, **streams: Any
    ) -> subprocess.Popen[bytes]:
        program, parent = self._program, os.getpid()

        def prepare() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if user:
                # In another group than its user's, it is closed to them: they can read neither its files nor memory.
                os.setgroups(user.groups)
                os.setgid(_NO_GROUP - (user.gid == _NO_GROUP))
                os.setuid(user.uid)
            processes.die_with(parent)

        command = plans.command(program, config, *plans.checks(self.order.configuration), *words)
        environment = plans.environment(program)
        try:
            return subprocess.Popen(command, env=environment, pass_fds=[config.fileno()], preexec_fn=prepare, **streams)
        except OSError as error:
            raise Failed(f"{program} cannot be run: {error.strerror}") from None

    def _run(self, *words: str, given: bytes = b"", user: Identity | None = None) -> bytes:
        """Return rclone's output, or raise Failed."""
        ran = self._try(*words, given=given, user=user)
        if ran.returncode:
            raise Failed(plans.complaint(ran.stderr))
        return ran.stdout

    def _try(self, *words: str, given: bytes = b"", user: Identity | None = None) -> subprocess.CompletedProcess[bytes]:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with plans.configuration(self.order.configuration, user.uid if user else None) as config:
            process = self._start(config, words, user, cwd="/", **pipes)
        output, log = process.communicate(given)
        return subprocess.CompletedProcess(words, process.returncode, output, log)

    def _prove(self) -> None:
        self._run(*plans.probe(self.order.path))
