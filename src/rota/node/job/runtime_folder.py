"""An attempt's private runtime folder, and the variables that lead programs to it.

tmux, screen and other per-user daemons find their server by a socket in a folder of the user's. With a folder for each
attempt, a session that is started in a run stays in that run, and ending the run ends no session outside it.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack, suppress
from typing import Mapping

from rota.node.folders import remove_tree
from rota.node.spool import Identity, Spec

_FOLDER_VARIABLES = ("TMUX_TMPDIR", "SCREENDIR", "XDG_RUNTIME_DIR")
_SESSION_VARIABLES = ("TMUX", "TMUX_PANE", "STY")  # each names a server, whatever the folder
_IN_SHARED_MEMORY = {"TMUX_TMPDIR": "/dev/shm", "SCREENDIR": "/dev/shm/screen"}
_LONGEST_TMPDIR = 39  # a socket's path has 107 bytes, and Ray adds 68 to this one


class RuntimeFolder(ExitStack):
    """An attempt's runtime and temporary folders. Closing it removes them."""

    def create(self, spec: Spec) -> None:
        """Make the folder and add its variables to the spec's. A full /tmp keeps no job from starting."""
        variables = spec.environment
        for name in _SESSION_VARIABLES:
            variables.pop(name, None)
        folder = None
        if spec.container or any(bind.target == "/tmp" for bind in spec.binds):  # it would not see the folder
            variables.update({name: path for name, path in _IN_SHARED_MEMORY.items() if name not in variables})
        else:
            with suppress(OSError):
                folder = self._make_folder(spec)
                variables.update({name: folder for name in _FOLDER_VARIABLES if name not in variables})
        if "SLURM_JOB_ID" in variables:  # scripts from sites that set it would otherwise write to /
            variables.setdefault("SLURM_TMPDIR", variables.get("ROTA_SCRATCH", "/tmp"))
        with suppress(OSError):
            if spec.temporary_folder:
                variables["TMPDIR"] = variables["ROTA_TMPDIR"] = self._make_temporary(spec, folder)

    def _make_folder(self, spec: Spec) -> str:
        fd = _make_private(folder := spec.runtime_folder, spec.identity)
        self.callback(os.close, fd)
        self.callback(remove_tree, folder)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)  # systemd-tmpfiles spares a locked folder, however old
        return folder

    def _make_temporary(self, spec: Spec, folder: str | None) -> str:
        """Return a path to the temporary folder that is short enough for sockets."""
        path = spec.temporary_folder
        os.close(_make_private(path, spec.identity))
        self.callback(_remove_if_empty, path)  # the server clears a scratch folder that has files
        if len(path) <= _LONGEST_TMPDIR or not folder:
            return path
        scratch, name = os.path.split(path)
        os.symlink(scratch, f"{folder}/.scratch")
        return f"{folder}/.scratch/{name}"


def for_step(given: Mapping[str, str], attempt: Mapping[str, str]) -> dict[str, str]:
    """Return srun's variables with the attempt's folders, since srun may run in a login or on another node."""
    variables = {name: value for name, value in given.items() if name not in (*_SESSION_VARIABLES, *_FOLDER_VARIABLES)}
    variables.update({name: attempt[name] for name in _FOLDER_VARIABLES if name in attempt})
    if "ROTA_TMPDIR" in attempt and "TMPDIR" not in variables:
        variables["TMPDIR"] = variables["ROTA_TMPDIR"] = attempt["ROTA_TMPDIR"]
    return variables


def make_chosen_tmpdir(spec: Spec) -> None:
    """Make a TMPDIR that the submitter set. Call it in the job's process, as its owner.

    One in /dev/shm is made because the run's own /dev/shm starts empty. A Slurm job's is made wherever it is, and
    replaced by /tmp if that fails or it is unset, as slurmstepd does.
    """
    slurm_job = "SLURM_JOB_ID" in spec.environment
    path = spec.environment.setdefault("TMPDIR", "/tmp") if slurm_job else spec.environment.get("TMPDIR")
    if not path or os.access(path, os.W_OK | os.X_OK):
        return
    try:
        if path.startswith("/dev/shm/"):
            os.makedirs(path, 0o700, exist_ok=True)
        elif slurm_job:
            with suppress(FileExistsError):  # another task came first
                os.mkdir(path, 0o700)
        problem = "" if os.access(path, os.W_OK | os.X_OK) else f"TMPDIR [{path}] is not writeable"
    except OSError as error:
        problem = f"Unable to create TMPDIR [{path}]: {error.strerror}"
    if problem and slurm_job:
        spec.environment["TMPDIR"] = "/tmp"
        os.write(2, os.fsencode(f"slurmstepd: error: {problem}\nslurmstepd: error: Setting TMPDIR to /tmp\n"))


def _make_private(path: str, owner: Identity | None) -> int:
    os.mkdir(path, 0o700)
    fd = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    if owner:
        os.fchown(fd, owner.uid, owner.gid)
    return fd


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)
