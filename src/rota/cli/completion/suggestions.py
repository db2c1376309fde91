"""What may come next on a command line, as the command's own parser has it.

The ids and names that an argument may take, from a server that is already running and answers at once.
"""

import argparse
import re
import shlex
import threading
from argparse import Action
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from rota.cli import commands
from rota.cli.commands.reservations.reserve import handle
from rota.cli.commands.runs.show import label
from rota.cli.parsing import Parser
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.slurm_syntax import shims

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


class _Declared(Exception):
    pass


class _Declaring(Parser):
    """Stops its command where that would begin to read its arguments."""

    def parse_known_args(self, *_: object, **__: object) -> NoReturn:
        raise _Declared

    parse_known_intermixed_args = parse_known_args


def parser_of(command: str) -> Parser:
    """Return a command's parser with all its arguments declared, without running the command."""
    parser = _Declaring(command, commands.SUMMARIES[command], [])
    with suppress(_Declared):
        commands.load(command)(parser)
    return parser


def arguments_of(command: str) -> list[Action]:
    return parser_of(command)._actions


def suggest(line: str) -> Words | None:
    """For the last word of a line that ends at the cursor. None leaves it to the shell's file names."""
    *before, begun = _split(line)
    before = before[2:] if before[1:2] == ["help"] else before[1:]
    found: Words | None = _subcommands(before)
    if command := commands.named(before):
        own = _within(command, before[len(command.split()) :], begun)
        found = found | (own or {}) if found else own
    elif before and before[0] in shims.COMMANDS:
        return None
    return found and {word: meaning for word, meaning in found.items() if word.startswith(begun)}


def _split(line: str) -> list[str]:
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *before, begun = shlex.split(f"{line}.{closing}")  # the dot keeps a last word that is empty
            return [*before, begun[:-1]]
    return [""]


def _subcommands(before: list[str]) -> Words:
    paths = (name.split() for name in (*commands.SUMMARIES, *shims.COMMANDS))
    following = (path[len(before)] for path in paths if path[: len(before)] == before and path != before)
    return {word: commands.SUMMARIES.get(" ".join([*before, word]), "") for word in following}


def _within(command: str, typed: list[str], begun: str) -> Words | None:
    arguments = arguments_of(command)
    options = {name: each for each in arguments for name in each.option_strings}
    places = [each for each in arguments if not each.option_strings]
    awaited = None
    for word in typed:
        if awaited:
            awaited = None
        elif word == "--":
            return None
        elif word.startswith("-"):
            awaited = options[word] if word in options and options[word].nargs != 0 else None
        elif not places or places[0].nargs == argparse.REMAINDER:
            return None  # the rest is another program's
        elif places[0].nargs not in ("*", "+"):
            del places[0]
    if awaited:
        return _values(command, awaited)
    option, equals, _ = begun.partition("=")
    if equals and option in options:
        values = _values(command, options[option])
        return values and {f"{option}={word}": meaning for word, meaning in values.items()}
    if begun.startswith("-") or not places:
        return {name: (each.help or "").replace("%%", "%") for name, each in options.items()}
    return None if equals else _values(command, places[0])


def _keys(command: str) -> Words | None:
    from rota.model import limits, pools  # which would slow every other Tab

    if command == "limits set":
        return {f"{key}=": "" for key in (*limits.KEYS, *limits.TOTAL_KEYS)}
    if command in ("pool add", "pool set"):
        return {f"{key}=": "" for key in pools.KEY_NAMES if key.islower()}  # capitals stand for a name
    return None


def _values(command: str, argument: argparse.Action) -> Words | None:
    if argument.dest == "settings":
        return _keys(command)
    found = dict.fromkeys(argument.choices, "") if argument.choices else look_up(command, argument)
    no_file = argument.option_strings and not re.search("FILE|FOLDER|PATH", str(argument.metavar or "PATH"))
    return {} if found is None and no_file else found
