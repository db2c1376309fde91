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
    """A bucket cannot be used. The message says why, as the end of a sentence."""


class Source(ABC):
    """One bucket of a plan, as the mounter drives it: `open`, `monitor` while the job runs, `stage_out`, `remove`."""

    def __init__(self, plan: BucketPlan, number: int) -> None:
        self.bucket, self.place = plan.orders[number], plan.place(number)
        self._plan, self._number = plan, number
        self.error = ""  # why uploads are failing, if they are
        self.unsent = 0  # files
        self.remarks: list[str] = []  # for the job's log, after the stage-out

    @abstractmethod
    def open(self) -> None:
        """Make the bucket available at `place`."""

    def monitor(self) -> None:  # noqa: B027
        """Check on the bucket, now and then while the job runs. Raise Failed if the job can no longer reach it."""

    @abstractmethod
    def stage_out(self) -> bool:
        """Do one step of the stage-out, whichever mounter opened the bucket.

        Return whether the store has everything.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove the local files. Call it only after the stage-out."""

    @property
    @abstractmethod
    def unsent_folder(self) -> str:
        """The folder that holds the writes that are not uploaded yet."""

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
                os.setgid(_NO_GROUP - 1 if user.gid == _NO_GROUP else _NO_GROUP)
                os.setuid(user.uid)
            processes.die_with(parent)

        command = plans.command(program, config, *plans.checks(self.bucket.configuration), *words)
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
        with plans.configuration(self.bucket.configuration, user.uid if user else None) as config:
            process = self._start(config, words, user, cwd="/", **pipes)
        output, log = process.communicate(given)
        return subprocess.CompletedProcess(words, process.returncode, output, log)

    def _probe_store(self) -> None:
        """Raise Failed unless the store answers, has the bucket and takes the credentials."""
        self._run(*plans.probe(self.bucket.path))
