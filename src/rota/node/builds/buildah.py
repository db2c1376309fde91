"""Runs Buildah as a build's owner, who is root only in a user namespace.

A root supervisor maps the namespace's other ids to a range that Rota has set aside, so the owner needs no line in
/etc/subuid. Under any other supervisor, Buildah makes the namespace itself, from the ranges that its user has. That
takes newuidmap, without which the namespace has only one id.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import tempfile
from typing import NoReturn

from rota.node.isolation import kernel
from rota.node.isolation.mount_sources import as_owner
from rota.node.spool import BUILD_IDS, BuildPlan, Identity, Spec

_LONGEST_OUTPUT = 16 << 20
# Buildah asks for more than a user may have, unless it is told. Older ones first lower their own limits to these.
_LIMITS = {"nofile": (resource.RLIMIT_NOFILE, 1 << 20), "nproc": (resource.RLIMIT_NPROC, 1 << 15)}


class BuildFailed(Exception):
    """The build cannot go on. The message is empty if Buildah has written the cause in the log."""


class Buildah:
    def __init__(self, spec: Spec, plan: BuildPlan, scratch: str) -> None:
        self._program, self._owner, self._first_id = spec.command[0], spec.identity, plan.first_id
        self._home, self._scratch = f"{plan.cache}/home", scratch
        self._settings = f"{self._home}/.config/containers"
        self._environment = {
            **{name: value for name, value in spec.environment.items() if name.lower().endswith("_proxy")},
            "PATH": f"{spec.environment['PATH']}:/usr/sbin:{os.path.dirname(os.path.realpath(self._program))}",
            "HOME": self._home,
            "TMPDIR": f"{self._home}/tmp",  # which has the folders of RUN --mount=type=cache
            "XDG_RUNTIME_DIR": scratch,
            "CONTAINERS_CONF": f"{self._settings}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{self._settings}/storage.conf",
        }
        self._maps_itself = not self._owner and bool(shutil.which("newuidmap", path=spec.environment["PATH"]))
        if not self._maps_itself:
            self._environment["_CONTAINERS_USERNS_CONFIGURED"] = "done"
            self._environment["_CONTAINERS_ROOTLESS_UID"] = str(self._owner.uid if self._owner else os.geteuid())
            self._environment["_CONTAINERS_ROOTLESS_GID"] = str(self._owner.gid if self._owner else os.getegid())

    def configure(self) -> None:
        """Write Buildah's settings, so that it shares no storage with the daemon or with the owner's own Podman."""
        files = {
            # Steps have the machine's network, so Buildah never runs netavark, though it insists on finding one.
            "containers.conf": f"[engine]\nhelper_binaries_dir = [{_toml(self._settings)}]",
            "netavark": "",
            "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
            "storage.conf": (
                '[storage]\ndriver = "overlay"\n'
                f"graphroot = {_toml(f'{self._home}/storage')}\n"
                f"runroot = {_toml(f'{self._scratch}/run')}\n"
                # The user of a personal server may have no ids but their own.
                f'[storage.options.overlay]\nignore_chown_errors = "{"false" if self._owner else "true"}"'
            ),
        }
        with as_owner(self._owner):
            for folder in (self._settings, self._environment["TMPDIR"]):
                os.makedirs(folder, exist_ok=True)
            for name, text in files.items():
                with open(f"{self._settings}/{name}", "w", encoding="utf-8") as file:
                    file.write(f"{text}\n")
            os.chmod(f"{self._settings}/netavark", 0o700)

    def build(self, *arguments: str) -> None:
        """Run `buildah build`, with its output in the log.

        Under root its steps need no container runtime, since the user namespace and the run's cgroup confine them.
        It pulls nothing: the daemon has, with the site's mirrors and the owner's logins.
        """
        limits = (f"--ulimit={name}={_hard_limit(*limit)}:{_hard_limit(*limit)}" for name, limit in _LIMITS.items())
        # A chroot's steps must set their groups, which a personal server's namespace may not allow.
        isolation = ["--isolation=chroot"] if self._owner else ["--isolation=rootless", "--network=host"]
        options = [*isolation, "--layers", "--format=docker", "--pull-never", *limits]
        if self._run(["build", *options, *arguments], 1, 2):
            raise BuildFailed

    def output(self, *arguments: str) -> str:
        with tempfile.TemporaryFile(dir=os.path.dirname(self._home)) as file:
            if self._run(list(arguments), file.fileno(), 2):
                raise BuildFailed(f"`buildah {arguments[0]}` did not succeed.")
            file.seek(0)
            return file.read(_LONGEST_OUTPUT).decode(errors="replace")

    def succeeds(self, *arguments: str) -> bool:
        with open(os.devnull, "wb") as nowhere:
            return not self._run(list(arguments), nowhere.fileno(), nowhere.fileno())

    def _run(self, arguments: list[str], stdout: int, stderr: int) -> int:
        """Run Buildah, and return its wait status.

        Each call has a new namespace. In a shared one, a process that a step left behind could trace the child while
        that still has root's uid.
        """
        (unshared, tell_unshared), (mapped, tell_mapped) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            os.close(tell_mapped)
            self._execute(arguments, (stdout, stderr), tell_unshared, mapped)
        os.close(tell_unshared)
        os.close(mapped)
        with open(unshared, "rb", buffering=0) as waiting, open(tell_mapped, "wb", buffering=0) as telling:
            if self._owner and waiting.read(1):
                self._map_ids(pid, self._owner)
                telling.write(b".")
        return os.waitpid(pid, 0)[1]

    def _execute(self, arguments: list[str], output: tuple[int, int], tell_unshared: int, mapped: int) -> NoReturn:
        try:
            if self._owner:
                os.setgroups([])
                kernel.own_unmapped_users()
                os.write(tell_unshared, b".")
                if not os.read(mapped, 1):
                    os._exit(1)
                os.setresgid(0, 0, 0)
                os.setresuid(0, 0, 0)
                kernel.own_mounts()
            elif not self._maps_itself:
                kernel.own_users((0, 0))
                kernel.own_mounts()
            os.chdir(self._scratch)
            for target, fd in enumerate(output, 1):
                os.dup2(fd, target)
            os.execve(self._program, [self._program, *arguments], self._environment)
        except OSError as error:
            os.write(2, os.fsencode(f"rota: {self._program} cannot be run in a user namespace: {error.strerror}.\n"))
        finally:
            os._exit(1)

    def _map_ids(self, pid: int, owner: Identity) -> None:
        try:
            for name, own in (("uid_map", owner.uid), ("gid_map", owner.gid)):
                with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
                    file.write(f"0 {own} 1\n1 {self._first_id + 1} {BUILD_IDS - 1}\n".encode())
        except OSError as error:
            raise BuildFailed(f"The ids from {self._first_id} cannot be given to it: {error.strerror}.") from None


def _hard_limit(kind: int, most: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return most if hard == resource.RLIM_INFINITY else min(hard, most)


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
