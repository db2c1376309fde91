"""What the commands ask the server. Each list is fetched once, and only if something needs it."""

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

    from rota.cli.slurm.jobs import Job
    from rota.client.calls import Json

MIN_JOB_AGE = 300  # for how many seconds squeue and scontrol go on knowing a job that has ended
RECENTLY = f"now-{MIN_JOB_AGE}"


class ServerState:
    def __init__(self) -> None:
        self.transport = Transport()
        self.utc_offset = time.localtime().tm_gmtoff  # the server reads typed times by this clock

    def jobs(self, ids: JobIds, users: Sequence[str] = (), **wanted: object) -> list[Job]:
        """`wanted` is the rest of a search."""
        names = [self.user_named(each) for each in users]
        try:
            runs = calls.search(self.transport, ids.refs, users=names, utc_offset=self.utc_offset, **wanted)
        except NotFound:
            if unknown := [name for name in names if name not in self.users]:
                raise Usage(f"Invalid user: {unknown[0][:60]}", 1) from None
            raise
        return list(ids.jobs(runs))

    def crowds(self, users: Sequence[str], **wanted: object) -> list[Json] | None:
        """Live runs in brief. None where `jobs` must be asked: for an unknown user, or of an earlier release."""
        search = {"users": [self.user_named(each) for each in users], **wanted}
        try:
            crowds: list[Json] = self.transport.post("/runs/crowds", search, repeatable=True)
        except (BadInput, NotFound):
            return None
        return crowds

    def user_named(self, typed: str) -> str:
        """Rota's name for someone who is given by that, by their Unix account or by its uid."""
        by_account = (name for name, user in self.users.items() if typed in (user["account"], str(user["uid"])))
        return typed if typed in self.users else next(by_account, typed)

    def pool_named(self, typed: str) -> str:
        """By its name or an alias."""
        aliased = (name for word in (typed, "*") for name, pool in self.pools.items() if word in pool["aliases"])
        return typed if typed in self.pools else next(aliased, typed)

    def uid(self, name: str) -> str:
        """Empty for someone who is no longer a user."""
        uid = self.users.get(name, {}).get("uid")
        return "" if uid is None else str(uid)

    def group(self, name: str) -> tuple[str, str]:
        """The name and gid of someone's group, as far as this machine knows them."""
        try:
            import grp
            import pwd

            group = grp.getgrgid(pwd.getpwuid(int(self.uid(name))).pw_gid)
        except (ImportError, KeyError, ValueError):
            return "", ""
        return group.gr_name, str(group.gr_gid)

    @cached_property
    def server(self) -> Json:
        server: Json = self.transport.get("/server")
        return server

    @cached_property
    def users(self) -> dict[str, Json]:
        return self._by_name("/users")

    @cached_property
    def teams(self) -> dict[str, Json]:
        return self._by_name("/teams")

    @cached_property
    def pools(self) -> dict[str, Json]:
        """The default comes first."""
        return self._by_name("/pools")

    @cached_property
    def max_runtime(self) -> int | None:
        """The caller's, which is what a partition's MaxTime means to them."""
        on_jobs = (each for each in self.transport.get("/limits") if each["source"] != GPU_RESERVATIONS)
        limits = (each["limit"] for each in on_jobs if each["key"].endswith("max_runtime"))
        return min((int(limit) for limit in limits if limit), default=None)

    def _by_name(self, path: str) -> dict[str, Json]:
        return {each["name"]: each for each in self.transport.get(path)}
