"""The bodies of a search for runs and of a change to a run, whose values are still text, and their parsing."""

import time
from datetime import timedelta, timezone
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from rota.model.dependencies import Dependencies, RunRef
from rota.model.errors import BadInput
from rota.model.runs import Search
from rota.model.sizes import MAX_BATCH, MAX_TASKS
from rota.model.units import parse_count
from rota.server.runs.changes import Change, NewTime
from rota.server.runs.submit.fields import MAX_COMMENT, one_line, parse_moment, read_field

Names = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=MAX_BATCH)]
_Moment = Annotated[str | None, Field(max_length=100, examples=["now-2hours", "today", "2030-01-20T12:34"])]


class _Timed(BaseModel):
    """A body with times in it, which are read in the caller's time zone."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    utc_offset: int | None = Field(None, gt=-86400, lt=86400, description="In seconds, of the clock that is meant.")

    def moment(self, text: str | None, past: bool) -> float | None:
        zone = None if self.utc_offset is None else timezone(timedelta(seconds=self.utc_offset))
        return None if text is None else parse_moment(text, time.time(), zone, past)


class TypedSearch(_Timed):
    """A search for runs. A run must match every field that is given, by any one of the field's values."""

    runs: Names = Field([], description="Ids. An array brings its tasks, and a task its array.")
    users: Names = Field([])
    names: Names = Field([])
    pools: Names = Field([], description="Names or aliases.")
    teams: Names = Field([], description="Names or aliases.")
    since: _Moment = Field(None, description="It had not ended before this.")
    until: _Moment = Field(None, description="It had been submitted by this.")

    def read(self) -> Search:
        since, until = self.moment(self.since, past=True), self.moment(self.until, past=True)
        refs = [RunRef.parse(name) for name in self.runs]
        return Search(refs, self.users, self.names, self.pools, self.teams, since, until)


class TypedChange(_Timed):
    """A change to a run. A field that is left out stays as it is."""

    name: str | None = None
    comment: str | None = None
    time: str | None = Field(None, examples=["2h", "+30m", "none"], description="Counted from its start.")
    at_once: str | None = Field(None, description="How many of an array's tasks may run at once; 0 for any number.")
    after: str | None = Field(None, description="In place of its dependencies; empty for none.")
    begin: _Moment = None

    def read(self) -> Change:
        return Change(
            name=read_field("The name", _name, self.name),
            comment=read_field("The comment", lambda text: one_line(text, MAX_COMMENT), self.comment),
            time=read_field("The time limit", NewTime.parse, self.time),
            at_once=read_field("The cap on tasks", lambda text: parse_count(text, 0, MAX_TASKS), self.at_once),
            after=Dependencies() if self.after == "" else read_field("The dependency", Dependencies.parse, self.after),
            begin=self.moment(self.begin, past=False),
        )


def _name(text: str) -> str:
    if not (name := one_line(text)):
        raise BadInput("it cannot be empty.")
    return name
