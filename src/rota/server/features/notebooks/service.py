"""Starts JupyterLab in a run. The server stores nothing about it, and finds it again after a restart."""

import asyncio
from dataclasses import dataclass
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter

from rota.engines.exec_client import Command
from rota.engines.remote.connection import last_words
from rota.model.errors import Refused, Unavailable
from rota.model.runs import Run
from rota.model.storage.mounts import WORKSPACE
from rota.server.attempts import exec_endpoint
from rota.server.attempts.exec_endpoint import ExecEndpoints

_START_TIMEOUT = 900  # seconds, which may include installing JupyterLab


@dataclass(frozen=True, slots=True)
class Notebook:
    port: Annotated[int, Field(gt=0, lt=1 << 16)]  # inside the run
    token: Annotated[str, Field(pattern="^[0-9a-f]{48}$")]


class Notebooks:
    def __init__(self, exec_endpoints: ExecEndpoints) -> None:
        self._exec_endpoints = exec_endpoints
        self._starting: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def open(self, run: Run) -> Notebook:
        """Return the run's JupyterLab, starting it if needed. The caller has checked who may enter the run."""
        has_project = run.request.project or any(mount.target == WORKSPACE for mount in run.request.mounts)
        words, source = exec_endpoint.notebook_starter(WORKSPACE if has_project else ".")
        try:
            async with asyncio.timeout(_START_TIMEOUT), self._starting.setdefault(run.id, asyncio.Lock()):
                code, stdout, stderr = await self._exec_endpoints.capture(run, Command(words), source)
        except TimeoutError:
            raise Unavailable(f"JupyterLab has not started in run {run.label} after {_START_TIMEOUT // 60}m.") from None
        try:
            return TypeAdapter(Notebook).validate_json(stdout.strip().rpartition(b"\n")[2])
        except ValueError:
            why = last_words(stderr.decode(errors="replace"), 3) or f"Its starter exited with status {code}"
            raise Refused(f"JupyterLab could not start in run {run.label}. {why}.") from None
