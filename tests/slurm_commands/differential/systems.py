"""Runs the cases on one system, which is real Slurm or Rota, and records a transcript of each."""

import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import NamedTuple

PATIENCE = 200  # seconds for all the cases; Slurm takes up to 90 to enforce its shortest time limit
FIRST_ID = 1000
_AT_ONCE = 16
# Slurm follows a signal with CONT, and says this when the first has already ended the job.
_TOO_LATE = re.compile(r"slurmstepd\S*: error: _handle_signal_container: failed signal .* No such process\n")
# Slurm frees a step's CPUs a moment after its srun returns, so on a busy machine the next step may have to wait.
_TOO_SOON = re.compile(r"(srun: Job \d+ step creation \w+ disabled, retrying.*\n)+srun: Step created for job \d+\n")


class Transcript(NamedTuple):
    lines: list[str]
    errors: str  # compared only where a case sends them to the terminal
    finished: bool

    def summary(self, system):
        return f"On {system} it {'finished' if self.finished else 'hung'}, and its stderr was: {self.errors}"


class Job(NamedTuple):
    folder: str
    id: str
    state: str
    exit_code: str
    end: str
    nodes: str

    @property
    def recorded(self):
        """Return whether the job is fully recorded. Slurm may record its end before its other fields."""
        return self.refused or (self.end != "Unknown" and self.folder)

    @property
    def refused(self):
        """Return whether this is a submission that was refused. Slurm records some of those as jobs."""
        return (self.state, self.nodes) == ("FAILED", "None assigned")

    def is_in(self, folder):
        return Path(self.folder).is_relative_to(folder)


class System:
    """A place to run Slurm's commands. `enter` is a command prefix that runs there, and `hosts` its machine's names."""

    def __init__(self, folder, user, hosts, env, enter=()):
        self.folder, self.user, self.hosts, self.enter = folder, user, hosts, enter
        self._numbers = count()
        shutil.copytree(Path(__file__).with_name("commands"), folder / "commands")
        names = {"USER": user.pw_name, "LOGNAME": user.pw_name, "HOME": user.pw_dir, "SHELL": "/bin/bash"}
        self.env = env | names | {"PATH": f"{env['PATH']}:{folder}/commands", "LC_ALL": "C.UTF-8"}

    def transcripts(self, cases):
        """Run the cases. Return what each one's terminal showed, how its jobs ended, and the files that it left."""
        self._deadline = time.monotonic() + PATIENCE
        folders = [self._folder_for(next(self._numbers), case) for case in cases]
        self._play(cases, folders)
        jobs = self._jobs()
        return [self._transcript(folder, [job for job in jobs if job.is_in(folder)]) for folder in folders]

    def _folder_for(self, number, case):
        folder = self.folder / f"case{number}"
        folder.mkdir()
        (folder / "job.sh").write_text(case.script)
        (folder / "job.sh").chmod(0o755)
        for path in (folder, folder / "job.sh"):
            os.chown(path, self.user.pw_uid, self.user.pw_gid)
        return folder

    def _play(self, cases, folders):
        """Run the cases that need the whole node first, and alone. Then run the rest together, the slowest first."""
        order = sorted(zip(cases, folders, strict=True), key=lambda pair: pair[0].topic != "time_limits")
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            for pair in order:
                if pair[0].topic == "whole_node":
                    self._type(*pair)
            list(threads.map(lambda pair: pair[0].topic == "whole_node" or self._type(*pair), order))

    def _type(self, case, folder):
        session = f"exec >.terminal 2>.errors; trap 'echo \"(status $?)\"' ERR\n{case.typed}\ntouch .typed"
        self._bash(session, folder)

    def _bash(self, text, folder):
        identity = [f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--init-groups"]
        seconds = str(max(self._deadline - time.monotonic(), 10))
        command = [
            *self.enter,
            "timeout",
            "-k5",
            seconds,
            "setpriv",
            *identity,
            "env",
            "-C",
            folder,
            "bash",
            "-c",
            text,
        ]
        return subprocess.run(command, env=self.env, input="", capture_output=True, text=True, umask=0o022)

    def _jobs(self):
        """Return every job, once all have ended or the time has run out."""
        # Only when asked by id does Slurm list a job that never could have started.
        ids = ",".join(map(str, range(FIRST_ID, FIRST_ID + 500)))
        sacct = f"sacct -nXP --format=WorkDir,JobID,State,ExitCode,End,NodeList --jobs={ids}"
        while True:
            queued = self._bash("squeue --noheader", self.folder).stdout
            listed = self._bash(sacct, self.folder)
            assert listed.returncode == 0, listed.stderr
            jobs = [Job(*line.split("|")) for line in listed.stdout.splitlines()]
            if (not queued and all(job.recorded for job in jobs)) or time.monotonic() > self._deadline:
                return [job for job in jobs if not job.refused]
            time.sleep(2)

    def _transcript(self, folder, jobs):
        rename = self._renamer(folder, jobs)
        lines = [f"terminal: {line}" for line in rename((folder / ".terminal").read_text()).splitlines()]
        lines += sorted(rename(f"job {job.id} {job.state} {job.exit_code}") for job in jobs)
        files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".sh")
        for name, text in sorted((rename(str(path.relative_to(folder))), rename(path.read_text())) for path in files):
            lines += [f"{name}: {line}" for line in text.splitlines()] or [f"{name} is empty"]
        finished = any(folder.rglob(".typed")) and all(job.recorded for job in jobs)
        return Transcript(lines, (folder / ".errors").read_text(), finished)

    def _renamer(self, folder, jobs):
        """Return a function that replaces what differs between systems. A case's jobs become <1>, <2> and so on."""
        submitted = sorted({int(job.id.partition("_")[0]) for job in jobs})
        ids = {str(job): f"<{number}>" for number, job in enumerate(submitted, 1)}
        words = dict.fromkeys(self.hosts, "<node>") | {self.user.pw_name: "<user>", str(self.user.pw_uid): "<uid>"}
        words["slurmstepd-<node>"] = "slurmstepd"  # only some builds of Slurm name the node

        def rename(text):
            text = _TOO_SOON.sub("", _TOO_LATE.sub("", text)).replace(str(folder), "<folder>")
            text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "<time>", text)
            for word, name in words.items():
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", name, text)
            return re.sub(r"[1-9]\d*", lambda number: ids.get(number[0], number[0]), text)

        return rename
