"""The settings of a Slurm pool."""

import re
from dataclasses import dataclass

from rota.model.errors import BadInput, quoted
from rota.model.pools import KEYS, Pool
from rota.model.units import parse_span

RUNTIMES = ("apptainer", "singularity", "pyxis")

_NAME = r"\w[\w.@+-]{0,127}"
_PATH = r"[^\x00-\x1f|]{1,1000}"
# Each with what it must match, and an example.
_FORMS = {
    "host": (r"\w[\w.@:/\[\]-]{0,254}", "login.example.edu, me@login or a Host of ~/.ssh/config"),
    "user": (_NAME, "alice"),
    "contact": (_NAME, "alice"),
    "partition": (rf"{_NAME}(?: *, *{_NAME})*", "gpu or gpu,batch"),
    "account": (_NAME, "physics"),
    "accounts": ("teams", "teams, which asks for each run's team as its account"),
    "qos": (_NAME, "normal"),
    "folder": (_PATH, "/scratch/$USER/rota"),
    "shared": (r"/[^,\x00-\x1f]*(?:, */[^,\x00-\x1f]*)*|nothing", "/home,/data or nothing"),
    "python": (_PATH, "/usr/bin/python3.11"),
    "containers": ("|".join(RUNTIMES), ", ".join(RUNTIMES)),
    "poll": (r".{1,20}", "30s"),
}


@dataclass(frozen=True, slots=True)
class Settings:
    contact: str | int  # the local account through which the nodes are watched
    host: str | None  # None is this machine
    user: str | None  # the one local account that all jobs go through
    partitions: tuple[str, ...]
    account: str | None
    qos: str | None
    folder: str
    shared: tuple[str, ...]
    python: str | None
    containers: str | None
    poll: float
    teams_are_accounts: bool = False

    @property
    def least_gap(self) -> float:
        """The least time between two calls of squeue, or of sinfo."""
        return self.poll / 10


def read_settings(pool: Pool) -> Settings:
    for key, text in pool.options.items():
        if key not in _FORMS:
            raise BadInput(f"{key[:60]}: no such key. A Slurm pool's are {', '.join(_FORMS)}, image, setup, {KEYS}.")
        if not re.fullmatch(_FORMS[key][0], text):
            raise BadInput(f"{key}: {quoted(text)} cannot be used. Write it like {_FORMS[key][1]}.")
    get = pool.options.get
    contact = get("user") or get("contact") or pool.added_by
    if contact is None:
        raise BadInput("Rota does not log in as root unasked. Say whose login watches the nodes, as in contact=alice.")
    shared = get("shared", "nothing" if get("host") or get("user") else "/")
    return Settings(
        host=get("host"),
        user=get("user"),
        contact=contact,
        partitions=_listed(get("partition", "")),
        account=get("account"),
        qos=get("qos"),
        folder=get("folder", ".rota"),
        shared=() if shared == "nothing" else _listed(shared),
        python=get("python"),
        containers=get("containers"),
        poll=_poll(get("poll", "30s")),
        teams_are_accounts=bool(get("accounts")),
    )


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _poll(text: str) -> int:
    try:
        return parse_span(text)
    except BadInput as error:
        raise BadInput(f"poll: {error}") from None
