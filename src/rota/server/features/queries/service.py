"""Answers SQL queries. Each caller has engines of their own, so the operating system limits what a query can read."""

import asyncio
import json
import re
import struct
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rota.model.errors import BadInput, NotFound, RotaError, TooLarge, Unavailable
from rota.model.people import Person, Principal
from rota.model.requests import Health, Kind, Payload, Request, Script
from rota.model.runs import Run
from rota.model.sizes import MAX_SQL
from rota.model.states import State
from rota.model.words import counted
from rota.server.core.live import LiveRuns
from rota.server.core.store.records import Blob
from rota.server.features.manifests.model import Status
from rota.server.features.queries.clusters import Depots, QueryClusters
from rota.server.features.queries.model import Output, QueryCluster
from rota.server.features.services.endpoints import CONNECT_ERRORS, Endpoint
from rota.server.features.services.model import Template
from rota.server.features.services.replicas import Group, Groups, Wanted
from rota.server.people.directory import Directory
from rota.server.runs.submit.service import Submissions, Submit

_FRAME = struct.Struct("!cI")
_GROUP = "cluster"
_LONGEST_QUERY = 86400  # seconds that a replaced engine has to finish its queries
_REVIEW_EVERY = 5
_LEAVING = (State.STOPPING, State.FINISHING)
# The server's own Python has DuckDB. Where a node or an image lacks that one, its own must have it.
_PYTHON = ("/bin/sh", "-c", '[ -x "$0" ] && exec "$0" "$@"; exec python3 "$@"', sys.executable)
_LOADER = """\
import contextlib, sys, types
with contextlib.suppress(ImportError):  # of DuckDB, which the engine reports
    for name, source in {sources!r}.items():
        module = types.ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))
        sys.modules[name] = module
exec(compile({engine!r}, "query_engine.py", "exec"))
"""


class Frame(NamedTuple):
    """A piece of a query's answer.

    `d` is data and `n` a note for the caller. The last is `z` for success, or `e` with an error as JSON.
    """

    letter: bytes
    data: bytes = b""

    def __bytes__(self) -> bytes:
        return _FRAME.pack(self.letter, len(self.data)) + self.data


class _GroupKey(NamedTuple):
    """Names one person's engines on one cluster."""

    cluster: str
    person: int

    def __str__(self) -> str:
        return f"{_GROUP} {self.cluster} {self.person}"


class Queries:
    def __init__(
        self,
        clusters: QueryClusters,
        depots: Depots,
        groups: Groups,
        submissions: Submissions,
        live: LiveRuns,
        directory: Directory,
    ) -> None:
        self._clusters, self._depots, self._groups = clusters, depots, groups
        self._submissions, self._live, self._directory = submissions, live, directory
        self._last_used: dict[_GroupKey, float] = {}
        self._changed = asyncio.Event()
        clusters.describe, clusters.changed = self._status, self._changed.set
        live.observe(self._on_change)

    def restore(self) -> None:
        """Adopt the engines that an earlier server left, so that they stay warm."""
        for run in list(self._live):
            if (role := run.request.role) and role.group.startswith(f"{_GROUP} ") and run.state not in _LEAVING:
                with suppress(NotFound):
                    self._warm(self._clusters.named(role.group.split()[1]), self._directory.people[run.owner])

    async def keep_reviewing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_EVERY if self._last_used else None):
                    await self._changed.wait()
            self._changed.clear()
            for engines in list(self._last_used):
                self._review(engines)

    def ask(self, principal: Principal, cluster: str | None, sql: str, output: Output) -> AsyncGenerator[Frame, None]:
        """Start a query, and return the frames of its answer. Closing those cancels the query.

        What can be refused before an engine starts is refused at once.
        """
        if len(sql) > MAX_SQL:
            raise TooLarge(f"The query is longer than the limit of {MAX_SQL >> 20}M.")
        if not sql.strip(" \t\r\n;"):
            raise BadInput("That is no query. Write it like: rota query \"SELECT * FROM 'data.csv'\"")
        if re.search("[\0\ud800-\udfff]", sql):
            raise BadInput("The query holds something that is not text. Save it as UTF-8.")
        person = principal.person
        chosen = self._clusters.named(cluster) if cluster else self._clusters.usual(person)
        engines = _GroupKey(chosen.name, person.id)
        if engines not in self._last_used or not self._groups[str(engines)].endpoints:
            self._submissions.dry_run(Principal(person), Submit(self._request(chosen, person), Payload()))
        return self._answer(engines, self._warm(chosen, person), json.dumps({"sql": sql, "output": output}))

    async def _answer(self, engines: _GroupKey, group: Group, asked: str) -> AsyncGenerator[Frame, None]:
        failures, note, failed = group.failures, "", list[Endpoint]()
        while len(failed) < 3:
            await group.endpoints.wait(1)
            if group.closed:
                yield _failure(Unavailable(f"Your query engine was stopped. {group.closed}"))
                return
            self._last_used[engines] = time.monotonic()
            if group.endpoints:
                async with group.endpoints.one(failed) as endpoint:
                    try:
                        reader, writer = await endpoint.connect()
                    except CONNECT_ERRORS:
                        endpoint.request_check()
                        failed.append(endpoint)
                        continue
                    with closing(writer):
                        writer.write(f"{endpoint.token}\n{asked}\n".encode())
                        try:
                            while (frame := await _next_frame(reader, endpoint.run)).letter in b"dn":
                                yield frame
                        finally:
                            writer.transport.abort()
                            if engines in self._last_used:
                                self._last_used[engines] = time.monotonic()
                        yield frame
                        return
            if group.failures > failures:
                if not group.busy:  # an older engine may still be answering
                    self._drop(engines, "It could not start.")  # nobody waits for another try
                yield _failure(Unavailable(f"Your query engine could not start. {group.error_text}"))
                return
            if (pending := next((each for each in group.parts() if each.state == "pending"), None)) and not note:
                note = f"Waiting for your query engine, run {pending.run}. {pending.reason}"
                yield Frame(b"n", note.encode())
        yield _failure(Unavailable(f"Your query engine cannot be reached. See `rota why {failed[-1].run}`."))

    def _warm(self, cluster: QueryCluster, person: Person) -> Group:
        """Return the group of a person's engines on a cluster, starting it if needed."""
        engines = _GroupKey(cluster.name, person.id)
        if not self._last_used:
            self._changed.set()
        self._last_used[engines] = time.monotonic()
        return self._groups.want(str(engines), self._wanted(cluster, person))

    def _review(self, engines: _GroupKey) -> None:
        """Stop engines that are idle, or that mount what their owner may no longer read.

        The next query starts others.
        """
        group, person = self._groups[str(engines)], self._directory.people[engines.person]
        try:
            cluster = self._clusters.named(engines.cluster)
        except NotFound:
            return self._drop(engines, "Its cluster was deleted.")
        if group.busy:
            return None
        if time.monotonic() - self._last_used[engines] > max(cluster.idle, 2):
            return self._drop(engines, "It had no queries to answer.")
        if self._wanted(cluster, person) != group.wanted:
            return self._drop(engines, "Its cluster, or what its owner may read, has changed.")
        return None

    def _on_change(self, before: Run | None, run: Run) -> None:
        """Drop a group when one of its engines is cancelled. Whoever did that wants the capacity, not a replacement."""
        if run.cancelled_by and before and not before.cancelled_by and (role := run.request.role):
            for engines in [each for each in self._last_used if str(each) == role.group]:
                self._drop(engines, f"Run {run.id} was cancelled by {run.cancelled_by}.")

    def _drop(self, engines: _GroupKey, reason: str) -> None:
        if self._last_used.pop(engines, None) is not None:
            self._groups.drop(str(engines), reason)

    def _request(self, cluster: QueryCluster, person: Person) -> Request:
        mounts = tuple(self._depots.mounts(person, cluster.depots))
        return Request(
            name=cluster.name,
            command=tuple(mount.target for mount in mounts),
            folder="",
            kind=Kind.SERVICE,
            millicpus=cluster.millicpus,
            memory=cluster.memory,
            compute=cluster.compute,
            mounts=mounts,
            queries=True,
        )

    def _wanted(self, cluster: QueryCluster, person: Person) -> Wanted:
        request, (script, digest) = self._request(cluster, person), _program()
        revision = Blob.of((repr(request), digest, person.teams)).digest[:8]
        template = Template(request, health=Health(period=15, startup=300), script=script)
        return Wanted(person.id, template, revision, cluster.replicas, _LONGEST_QUERY, rolling=False)

    def _status(self, name: str) -> Status:
        warm = [engines for engines in self._last_used if engines.cluster == name]
        parts = [
            replace(part, name=self._directory.people[engines.person].name)
            for engines in warm
            for part in self._groups[str(engines)].parts()
        ]
        if not warm:
            return Status("idle", "An engine starts at the first `rota query`.")
        return Status("warm", f"{counted(len(parts), 'engine')} for {counted(len(warm), 'user')}", tuple(parts))


@cache
def _program() -> tuple[Script, str]:
    """Return the engine as one script, which needs no Rota where it runs, and its digest."""
    *modules, engine = (Path(__file__).with_name(f"query_{name}.py") for name in ("files", "readers", "engine"))
    sources = {f"{__package__}.{path.stem}": path.read_text() for path in modules}
    script = Script(engine.name, _LOADER.format(sources=sources, engine=engine.read_text()), _PYTHON)
    return script, Blob.of(script).digest


async def _next_frame(reader: asyncio.StreamReader, run: int) -> Frame:
    """Read an engine's next frame. The caller controls the engine, so nothing that it sends is trusted."""
    with suppress(OSError, EOFError):
        letter, size = _FRAME.unpack(await reader.readexactly(_FRAME.size))
        if letter in b"dnez" and size <= 1 << 20:
            return Frame(letter, await reader.readexactly(size))
    return _failure(Unavailable(f"Your query engine stopped before the end. See `rota why {run}`."))


def _failure(error: RotaError) -> Frame:
    return Frame(b"e", json.dumps({"error": error.code, "message": str(error)}).encode())
