"""The Docker API over a Unix socket. Podman answers it too."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rota.engines.protocol import Rejected, Unreachable
from rota.model.storage.registries import Login

if TYPE_CHECKING:
    import httpx2

_TIMEOUT = 120
_CPU_PERIOD = 100_000  # microseconds
_PODMAN_WITH_CDI = (4, 1)


class Failed(Rejected):
    """An error from the daemon, in its own words."""

    def __init__(self, words: str, status: int = 500) -> None:
        super().__init__(" ".join(words.split())[:400].rstrip(".") + ".")
        self.status = status


@dataclass(frozen=True, slots=True)
class About:
    """Which daemon it is, and what it can do."""

    name: str
    version: str
    rootless: bool
    reads_cdi: bool
    runtimes: frozenset[str]


def usual_sockets(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return the paths where this user's own daemon would be. A variable that names one is the only place to look."""
    if named := environment.get("CONTAINER_HOST") or environment.get("DOCKER_HOST"):
        return (named.removeprefix("unix://"),) if named.startswith("unix://") else ()
    folder = environment.get("XDG_RUNTIME_DIR", f"/run/user/{os.geteuid()}") if os.geteuid() else "/run"
    return f"{folder}/docker.sock", f"{folder}/podman/podman.sock"


class Daemon:
    """A client of the daemon at whichever of the sockets is first seen to exist."""

    def __init__(self, sockets: Sequence[str]) -> None:
        self.sockets = sockets
        self._socket: str | None = None
        self._client: httpx2.AsyncClient | None = None
        self._about: About | None = None

    @property
    def socket(self) -> str | None:
        self._socket = self._socket or next(filter(os.path.exists, self.sockets), None)
        return self._socket

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    async def about(self, fresh: bool = False) -> About:
        if fresh or not self._about:
            info, version = await self.call("GET", "/info"), await self.call("GET", "/version")
            podman = any("Podman" in each["Name"] for each in version.get("Components") or ())
            self._about = About(
                "Podman" if podman else "Docker",
                version["Version"],
                "name=rootless" in (info.get("SecurityOptions") or ()),
                release_of(version["Version"]) >= _PODMAN_WITH_CDI if podman else bool(info.get("CDISpecDirs")),
                frozenset(info.get("Runtimes") or ()),
            )
        return self._about

    async def create(self, name: str, container: Mapping[str, Any]) -> None:
        """Create a container, which is described as Docker's API takes it."""
        if (await self.about()).name == "Podman" and container["HostConfig"].get("DeviceRequests"):
            await self.call("POST", "/v4.0.0/libpod/containers/create", _for_podman(name, container))
        else:
            await self.call("POST", "/containers/create", container, name=name)

    async def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        async with self._ask(method, path, json=body, params=query) as answer:
            return json.loads((await answer.aread()).strip() or "null")

    async def find(self, method: str, path: str, **query: Any) -> Any:
        """Do as `call` does, but return None where there is no such object."""
        try:
            return await self.call(method, path, **query)
        except Failed as failure:
            if failure.status != 404:
                raise
            return None

    async def ask_registry(self, reference: str, login: Login | None) -> None:
        """Raise Failed unless the registry gives this image's manifest. Only Docker has the call."""
        async with self._ask("GET", f"/distribution/{reference}/json", headers=_logged_in(login)):
            pass

    async def follow(self, path: str, login: Login | None = None, **query: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Start a pull or a push, and yield its progress.

        Either may be silent for any length of time, and ends if the generator is closed.
        """
        # Docker wants the header for a push, even with nothing in it.
        headers = _logged_in(login) if login or path.endswith("/push") else {}
        async with self._ask("POST", path, headers=headers, params=query, timeout=None) as answer:
            async for line in answer.aiter_lines():
                news = json.loads(line.strip() or "{}")
                # Docker has deprecated `error`, and means to stop sending it.
                if words := (news.get("errorDetail") or {}).get("message") or news.get("error"):
                    raise Failed(words)
                yield news

    @asynccontextmanager
    async def _ask(self, method: str, path: str, **parts: Any) -> AsyncIterator[httpx2.Response]:
        import httpx2

        if not self.socket:
            raise Unreachable("neither Podman nor Docker is running")
        if not self._client:
            transport = httpx2.AsyncHTTPTransport(uds=self.socket, verify=False, limits=httpx2.Limits())
            self._client = httpx2.AsyncClient(transport=transport, base_url="http://daemon", timeout=_TIMEOUT)
        try:
            async with self._client.stream(method, path, **parts) as answer:
                if answer.is_error:
                    raise Failed(_error_message(await answer.aread()), answer.status_code)
                yield answer
        except (httpx2.TransportError, json.JSONDecodeError) as error:
            raise Unreachable(f"the daemon at {self.socket} does not answer ({str(error) or 'timed out'})") from error


def _for_podman(name: str, container: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a container for Podman's own API. Before Podman 5.4, its Docker API ignores CDI devices in silence."""
    host = container["HostConfig"]
    described = {
        "name": name,
        "image": container["Image"],
        "entrypoint": container["Entrypoint"],
        "command": container["Cmd"],
        "user": container["User"],
        "work_dir": container["WorkingDir"],
        "env": dict(each.split("=", 1) for each in container["Env"]),
        "healthconfig": container["Healthcheck"],
        "labels": container["Labels"],
        "cap_drop": host["CapDrop"],
        "no_new_privileges": "no-new-privileges" in host["SecurityOpt"],
        "netns": {"nsmode": host["NetworkMode"]},
        "ipcns": {"nsmode": host["IpcMode"]},
        "shm_size": host["ShmSize"],
        "log_configuration": {"driver": host["LogConfig"]["Type"]},
        "devices": [{"path": device} for request in host["DeviceRequests"] for device in request["DeviceIDs"]],
    }
    if "UsernsMode" in host:
        described["userns"] = {"nsmode": host["UsernsMode"]}
    if "Memory" in host:
        described["resource_limits"] = {
            "memory": {"limit": host["Memory"]},
            "pids": {"limit": host["PidsLimit"]},
            "cpu": {"period": _CPU_PERIOD, "quota": host["NanoCpus"] * _CPU_PERIOD // 10**9},
        }
    return described


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))


def _logged_in(login: Login | None) -> dict[str, str]:
    auth = {"username": login.username, "password": login.password} if login else {}
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(auth).encode()).decode()}


def _error_message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
