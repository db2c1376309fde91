"""Finds the store that someone names to `rota cp`, if they may use it, and serves a workspace's folder as a store.

A folder is listed, read and written as one of its users. Each call runs file_helper.py once.
"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from rota.model.errors import BY_CODE, Refused, RotaError, Unavailable
from rota.model.people import Account, Person
from rota.model.storage.buckets import OWN_STORES, inner_path
from rota.model.storage.files import Entry, FileStore
from rota.model.storage.mounts import MountKind
from rota.server.core.permissions import require_member
from rota.server.core.programs import CHUNK, Streams, feed, running
from rota.server.features.buckets.service import Buckets
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.storage.space import require_room, while_there_is_room


class Folder:
    """A folder as a FileStore, with the rights of one Unix account."""

    read_only = False

    def __init__(self, top: str, account: Account) -> None:
        self._top, self._account = top, account

    async def entries(self, path: str, recursive: bool) -> AsyncGenerator[Entry, None]:
        async with self._run("entries", path, recursive=recursive) as streams:
            async for line in streams.output:
                yield Entry(*json.loads(line))

    async def stat(self, path: str) -> Entry:
        async with self._run("stat", path) as streams:
            answer = await streams.output.read()
        return Entry(*json.loads(answer))

    async def read(self, path: str) -> AsyncGenerator[bytes, None]:
        async with self._run("read", path) as streams:
            while data := await streams.output.read(CHUNK):
                yield data

    async def write(self, path: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        await require_room(self._top, size)
        async with self._run("write", path, size=size) as streams:
            await feed(streams, while_there_is_room(self._top, size, chunks))

    async def make_folder(self, path: str) -> None:
        async with self._run("make_folder", path):
            pass

    async def remove(self, path: str, recursive: bool) -> None:
        async with self._run("remove", path, recursive=recursive):
            pass

    def _run(self, op: str, path: str, **arguments: object) -> AbstractAsyncContextManager[Streams]:
        account = self._account
        ids = [account.uid, account.gid, account.groups] if os.geteuid() == 0 else None
        request = json.dumps([ids, self._top, op, {"path": inner_path(path), **arguments}]).encode()
        return running(partial(_start, request), _failure)


async def _start(request: bytes, **streams: Any) -> asyncio.subprocess.Process:
    words = ("-P", "-m", "rota.server.features.files.file_helper")
    process = await asyncio.create_subprocess_exec(sys.executable, *words, cwd="/", **streams)
    assert process.stdin
    process.stdin.write(request + b"\n")
    return process


def _failure(_status: int, log: bytes) -> RotaError:
    code, _, message = log.decode(errors="replace").strip().partition(" ")
    return BY_CODE[code](message) if code in BY_CODE else RotaError("The program that reads the folder was killed.")


class Files:
    def __init__(self, directory: Directory, buckets: Buckets, workspaces: Workspaces) -> None:
        self._directory, self._buckets, self._workspaces = directory, buckets, workspaces

    async def store(self, person: Person, name: str, team: str | None, project: str | None) -> FileStore:
        """Return the store of that name, if the person may use it.

        `workspace` and `team` are what a run of theirs, with that team and project, has at /workspace and /team. Any
        other name is a bucket's.
        """
        if name not in OWN_STORES:
            if team or project:
                raise Refused(f"{name} is a bucket, which is the same for every team. Leave out --team and --project.")
            return self._buckets.objects(self._buckets.usable(person, name))
        if not (account := await own_account(person)):
            raise Refused(f"{person.name} has no Unix account to open files as. An admin can `rota user set` one.")
        team = self._team(person, team, project)
        if name == "team" and not team:
            raise Refused("You are in no team. Your own files are in `workspace:`.")
        try:
            workspace = self._workspaces.ready(person, team, account)
        except OSError as error:
            raise Unavailable(f"The workspace could not be made: {error.strerror}.") from None
        source = self._workspaces.project_folder(workspace, project if name == "workspace" else None)
        if workspace.kind is MountKind.BUCKET:
            bucket, _, inner = source.partition("/")
            return self._buckets.objects(self._buckets[bucket], inner)
        return Folder(source, account)

    def _team(self, person: Person, team: str | None, project: str | None) -> str | None:
        if project is not None and (owner := self._directory.project(project).team):
            if team not in (None, owner):
                raise Refused(f"Project {project} is team {owner}'s, not team {team}'s. Leave out --team.")
            team = owner
        require_member(person, None if team is None else self._directory.team(team).name)
        return team or next(iter(person.teams), None)
