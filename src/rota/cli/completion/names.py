"""The ids and names that an argument may take, from a server that is already running and answers at once."""

import re
import threading
from argparse import Action
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rota.cli.inspecting import label
from rota.cli.reserving import handle
from rota.client.transport import Transport
from rota.model.errors import RotaError

Words = dict[str, str]  # each with what it means
Source = Callable[[Transport], Words]

_PATIENCE = 3
_MOST_RUNS = 30
_NEEDS_NO_QUOTES = re.compile(r"\w[\w.+-]*")
_KINDS = ("bucket", "cluster", "image", "node", "pool", "project", "secret", "service", "team", "user", "volume")
_MAKING = ("add", "create", "init")
_IN_A_RESERVATION = ("container", "exec", "extend", "forward", "jupyter", "keep-alive", "retire", "ssh")
_OF_LIVE_RUNS = ("cancel", "hold", "release")


def look_up(command: str, argument: Action) -> Words | None:
    """None for an argument that names nothing of the server's."""
    if not (source := _source(command, argument)):
        return None
    found: Words = {}

    def ask() -> None:
        with suppress(RotaError, OSError):
            if not (transport := Transport(may_start=False)).address.over_ssh:  # ssh may prompt
                found.update(source(transport))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_PATIENCE)
    return {word: meaning for word, meaning in found.copy().items() if _NEEDS_NO_QUOTES.fullmatch(word)}


def _source(command: str, argument: Action) -> Source | None:
    group, _, verb = command.partition(" ")
    if argument.metavar == "ID" and group != "token":
        return partial(_runs, ended=command not in _OF_LIVE_RUNS)
    if argument.option_strings:
        return partial(_named, f"/{argument.dest}s") if argument.dest in _KINDS else None
    if argument.dest != "name" or verb in _MAKING:
        return None
    if group in _IN_A_RESERVATION:
        return _reservations
    if group == "workflow":
        return partial(_named, "/resources", type=group)
    return partial(_named, f"/{group}s") if group in _KINDS else None


def _named(path: str, transport: Transport, **query: object) -> Words:
    return {each["name"]: "" for each in transport.get(path, **query)}


def _reservations(transport: Transport) -> Words:
    return {handle(run): run["state"] for run in transport.get("/reservations")}


def _runs(transport: Transport, ended: bool) -> Words:
    user = transport.get("/server")["user"]
    runs = transport.get("/runs", user=user, waiting=_MOST_RUNS)["runs"]
    runs += transport.get("/history", user=user, limit=_MOST_RUNS) if ended else []
    return {label(run): f"{run['name']}, {run['state']}" for run in runs}
