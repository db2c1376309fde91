"""One container for each run that has an image. It only sleeps: node/isolation/container.py moves the work into it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.engines.local.containers import gpus as container_gpus
from rota.engines.local.containers.daemon import About, Daemon, Failed
from rota.engines.local.containers.images import PRIVATE, Images
from rota.engines.local.gpus.slots import Gpu
from rota.engines.local.hierarchies import cgroup_name
from rota.engines.local.settings import ContainerSettings
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.model.checks import Check, Health
from rota.model.requests import Kind
from rota.model.units import MIB

_HOME, _RUN, _SLOTS, _USER = "rota.home", "rota.run", "rota.slots", "rota.user"
# The container's `sleep` comes from the image, and runs outside the attempt's cgroup before the image's devices are
# shut. So it runs as nobody, with no network and no sight of other processes, and it and the run's owner cannot reach
# each other.
_NOBODY = "65534:65534"
_SLEEPERS_LIMITS = {"Memory": 64 * MIB, "PidsLimit": 32, "NanoCpus": 10**9}
_FOR_ROOT = "Install Docker, or Podman and run `systemctl enable --now podman.socket`."
_FOR_OTHERS = "Install Podman and run `systemctl --user enable --now podman.socket`, or use a shared server."


@dataclass(frozen=True, slots=True)
class Sandbox:
    """A running container."""

    pid: int
    mounts: int  # the number of its mount namespace
    environment: dict[str, str]  # the image's


class Containers:
    def __init__(self, home: Path, settings: ContainerSettings) -> None:
        self._home, self._server, self._settings = home, cgroup_name(home), settings
        self.daemon = Daemon(settings.sockets)
        self.images = Images(self.daemon, self._server, home)

    @property
    def available(self) -> bool:
        """Whether runs may have images. A daemon that is expected, and down for a while, only keeps them waiting."""
        return self._settings.expected or bool(self.daemon.socket)

    async def close(self) -> None:
        self.images.close()
        await self.daemon.close()

    async def start(self, launch: Launch, gpus: Sequence[Gpu]) -> Sandbox:
        """Start the run's container.

        A reservation gets back the files that it had, while a job's attempts each start from the image.
        """
        run, about = launch.attempt.run, await self.daemon.about()
        if mismatch := _mismatch(about):
            raise Rejected(" ".join(mismatch))
        try:
            if image := await self._image_for(launch, gpus):
                await self._create(launch, image, gpus, about)
            await self.daemon.call("POST", f"/containers/{self._name(run)}/start")
        except Failed as failure:
            raise Rejected(f"Its container cannot be started: {failure}") from None
        try:
            return _sandbox_of(await self.daemon.call("GET", f"/containers/{self._name(run)}/json"), gpus)
        except Rejected:
            await self.stop(run)
            raise

    async def stop(self, run: int) -> None:
        with suppress(Failed):  # it has stopped already
            await self.daemon.call("POST", f"/containers/{self._name(run)}/stop", t=0)

    async def kept(self) -> list[int]:
        if not self.daemon.socket:
            return []
        found = await self.daemon.call(
            "GET", "/containers/json", all=1, filters=json.dumps({"label": [f"{_HOME}={self._home}"]})
        )
        runs = ((each["Labels"].get(_RUN, ""), each["Names"]) for each in found)
        return [int(run) for run, names in runs if run.isdecimal() and f"/{self._name(int(run))}" in names]

    async def discard(self, run: int) -> None:
        await self._remove(run)
        await self.images.remove(_snapshot_of(run))

    async def check(self, has_gpus: bool) -> Check:
        hint = _FOR_OTHERS if os.geteuid() else _FOR_ROOT
        if not self.available:
            return Check("Containers", Health.OK, f"None, so runs cannot have --image. {hint}")
        try:
            about = await self.daemon.about(fresh=True)
        except (Unreachable, Failed) as error:
            return Check("Containers", Health.WARNING, f"Images cannot run: {str(error).rstrip('.')}.", hint)
        if mismatch := _mismatch(about):
            return Check("Containers", Health.WARNING, *mismatch)
        found, mechanism = (
            f"{about.name} {about.version}",
            container_gpus.gpu_mechanism(about, self._settings.cdi_folders),
        )
        if has_gpus and not mechanism:
            return Check("Containers", Health.WARNING, f"{found} cannot give them GPUs.", container_gpus.HINT)
        gpus = f", with GPUs through {mechanism}" if has_gpus else ""
        return Check("Containers", Health.OK, f"{found} at {self.daemon.socket}{gpus}.")

    def _name(self, run: int) -> str:
        return f"{self._server}-{run}"

    async def _inspect(self, run: int) -> Any:
        """Return the daemon's description of the run's container, or None unless it is this server's own."""
        found = await self.daemon.find("GET", f"/containers/{self._name(run)}/json")
        return found if found and (found["Config"].get("Labels") or {}).get(_HOME) == str(self._home) else None

    async def _image_for(self, launch: Launch, gpus: Sequence[Gpu]) -> str | None:
        """Return the id of the image to make the run's container from, or None if its present container will do."""
        run, name = launch.attempt.run, launch.built_image or launch.grant.image or ""
        if launch.request.kind is Kind.RESERVATION and launch.attempt.number > 1:
            if _is_for(launch, kept := await self._inspect(run)):
                await self.images.require_access(name, kept["Image"], launch.logins)
                await self.stop(run)
                return None if kept["Config"]["Labels"][_SLOTS] == _slots(gpus) else await self._snapshot(run)
            # Its move to other GPUs was cut short.
            snapshot = await self.images.find(self.images.tagged(_snapshot_of(run)))
            if snapshot and _is_for(launch, snapshot):
                return str(snapshot["Id"])
        return str((await self.images.inspect(name, launch.logins))["Id"])

    async def _remove(self, run: int) -> bool:
        if found := await self._inspect(run):
            await self.stop(run)  # Podman would wait ten seconds for one that ignores SIGTERM
            await self.daemon.find("DELETE", f"/containers/{found['Id']}", force=1, v=1)
        return bool(found)

    async def _create(self, launch: Launch, image: str, gpus: Sequence[Gpu], about: About) -> None:
        run, account = launch.attempt.run, launch.account
        wanted = {
            "Image": image,
            "Entrypoint": ["sleep"],
            "Cmd": [str(2**31 - 1)],
            "User": "0:0" if about.rootless else _NOBODY,
            "WorkingDir": "/",
            "Env": ["NVIDIA_VISIBLE_DEVICES=void"],  # a CUDA image's own is "all"
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": {_HOME: str(self._home), _RUN: str(run), _SLOTS: _slots(gpus), _USER: account.name},
            "HostConfig": {
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges"],
                "NetworkMode": "none",
                "IpcMode": "private",
                "ShmSize": launch.grant.shape.memory,
                "LogConfig": {"Type": "none"},
                **({} if about.rootless else {"UsernsMode": "host", **_SLEEPERS_LIMITS}),
                **container_gpus.ask_for(gpus, about, self._settings.cdi_folders),
            },
        }
        try:
            await self.daemon.create(self._name(run), wanted)
        except Failed:
            if not await self._remove(run):  # an earlier attempt's, or an earlier database's
                raise
            await self.daemon.create(self._name(run), wanted)

    async def _snapshot(self, run: int) -> str:
        """Save the run's container as an image, and return its id.

        A container's devices cannot be changed, so its files must go to a new one.
        """
        repository, _, tag = self.images.tagged(_snapshot_of(run)).rpartition(":")
        query = {"container": self._name(run), "repo": repository, "tag": tag, "changes": f"LABEL {PRIVATE}=1"}
        return str((await self.daemon.call("POST", "/commit", {}, **query))["Id"])


def _snapshot_of(run: int) -> str:
    return f"run:{run}"


def _is_for(launch: Launch, found: Any) -> bool:
    """Return whether a container or snapshot is this user's. An earlier database may have given the id to another."""
    return bool(found) and (found["Config"].get("Labels") or {}).get(_USER) == launch.account.name


def _sandbox_of(container: Any, gpus: Sequence[Gpu]) -> Sandbox:
    pid, variables = container["State"]["Pid"], (each.partition("=") for each in container["Config"]["Env"])
    try:
        mounts = os.stat(f"/proc/{pid}/ns/mnt").st_ino
        ours = f"/{container['Id']}/" in Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
    except OSError:
        raise Rejected("Its container stopped at once. An image needs a `sleep` that this machine can run.") from None
    if not ours:
        raise Rejected("Its container is not among this server's processes. Run the server beside the daemon.")
    container_gpus.verify(pid, gpus)
    return Sandbox(pid, mounts, {name: value for name, _, value in variables})


def _slots(gpus: Sequence[Gpu]) -> str:
    return ",".join(sorted(gpu.slot.uuid for gpu in gpus if not gpu.slot.simulated))


def _mismatch(about: About) -> tuple[str, str] | None:
    """Return the problem and its fix if the daemon is another user's.

    A container can be entered only by the user whose daemon made it.
    """
    if about.rootless == bool(os.geteuid()):
        return None
    if about.rootless:
        return f"This {about.name} is a user's own, and the server is root's.", _FOR_ROOT
    return f"This {about.name} is root's, and the server is not.", _FOR_OTHERS
