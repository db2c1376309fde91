"""Fetches what the Slurm-named commands need from the server."""

from __future__ import annotations

import time
from functools import cached_property

from rota.cli.slurm.ids import JobIds
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import BadInput, NotFound
from rota.model.words import GPU_RESERVATIONS
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from rota.cli.slurm.jobs import Job
    from rota.wire.people import TeamView, UserView
    from rota.wire.pools import PoolView
    from rota.wire.quotas import LimitView
    from rota.wire.runs import PendingGroupView
    from rota.wire.server import ServerView

MIN_JOB_AGE = 300  # seconds for which squeue and scontrol still show a job that has ended
RECENTLY = f"now-{MIN_JOB_AGE}"


class ServerState:
    """The server's jobs, users, teams and pools. Jobs are fetched at each call; the rest once, on first use."""

    def __init__(self) -> None:
        self.transport = Transport()
        self.utc_offset = time.localtime().tm_gmtoff  # the server reads typed times by this clock

    def jobs(self, ids: JobIds, users: Sequence[str] = (), **filters: object) -> list[Job]:
        """Return the jobs that match the ids, the users and the other filters of a run search."""
        names = [self.user_named(each) for each in users]
        try:
            runs = calls.search(self.transport, ids.refs, users=names, utc_offset=self.utc_offset, **filters)
        except NotFound:
            if unknown := [name for name in names if name not in self.users]:
                raise Usage(f"Invalid user: {unknown[0][:60]}", 1) from None
            raise
        return list(ids.jobs(runs))

    def pending_groups(self, users: Sequence[str], **filters: object) -> list[PendingGroupView] | None:
        """Return the live runs in brief: equal pending runs come as one run, with the others' ids and names.

        Return None if the caller must use `jobs` instead, since a user is unknown.
        """
        search = {"users": [self.user_named(each) for each in users], **filters}
        try:
            groups: list[PendingGroupView] = self.transport.post("/runs/crowds", search, repeatable=True)
        except (BadInput, NotFound):
            return None
        return groups

    def user_named(self, typed: str) -> str:
        """Return Rota's name for a user who is given by that name, a Unix account or a uid."""
        by_account = (name for name, user in self.users.items() if typed in (user["account"], str(user["uid"])))
        return typed if typed in self.users else next(by_account, typed)

    def pool_named(self, typed: str) -> str:
        """Return the name of the pool that has this name or alias."""
        aliased = (name for word in (typed, "*") for name, pool in self.pools.items() if word in pool["aliases"])
        return typed if typed in self.pools else next(aliased, typed)

    def uid(self, name: str) -> str:
        """Return a user's uid, or an empty string for someone who is no longer a user."""
        uid = self.users[name]["uid"] if name in self.users else None
        return "" if uid is None else str(uid)

    def group(self, name: str) -> tuple[str, str]:
        """Return the name and gid of a user's primary group, or empty strings if this machine does not know them."""
        try:
            import grp
            import pwd

            group = grp.getgrgid(pwd.getpwuid(int(self.uid(name))).pw_gid)
        except (ImportError, KeyError, ValueError):
            return "", ""
        return group.gr_name, str(group.gr_gid)

    @cached_property
    def server(self) -> ServerView:
        server: ServerView = self.transport.get("/server")
        return server

    @cached_property
    def users(self) -> dict[str, UserView]:
        return self._by_name("/users")

    @cached_property
    def teams(self) -> dict[str, TeamView]:
        return self._by_name("/teams")

    @cached_property
    def pools(self) -> dict[str, PoolView]:
        """The pools by name, the default first."""
        return self._by_name("/pools")

    @cached_property
    def max_runtime(self) -> int | None:
        """The caller's limit on a job's run time, which is what a partition's MaxTime means to them."""
        every_limit: list[LimitView] = self.transport.get("/limits")
        on_jobs = (each for each in every_limit if each["source"] != GPU_RESERVATIONS)
        limits = (each["limit"] for each in on_jobs if each["key"].endswith("max_runtime"))
        return min((int(limit) for limit in limits if limit), default=None)

    def _by_name(self, path: str) -> dict[str, Any]:
        return {each["name"]: each for each in self.transport.get(path)}
