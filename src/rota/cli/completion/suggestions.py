"""Suggests what may come next on a command line.

Commands and options come from the commands' own parsers. Ids and names come from the server, if one is already running
and answers quickly.
"""

from __future__ import annotations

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
from rota.cli.commands.reservations.reserve import name_or_id
from rota.cli.commands.runs.show import label
from rota.cli.parsing import Parser
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.slurm_syntax import shims

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.runs import RunView

Words = dict[str, str]  # each word with its description
Source = Callable[[Transport], Words]

_SERVER_TIMEOUT = 3
_MOST_RUNS = 30
_NEEDS_NO_QUOTES = re.compile(r"\w[\w.+-]*")
_KINDS = ("bucket", "cluster", "image", "node", "pool", "project", "secret", "service", "team", "user", "volume")
_CREATING_VERBS = ("add", "create", "init")
_TAKE_A_RESERVATION = ("container", "exec", "extend", "forward", "jupyter", "keep-alive", "retire", "ssh")
_TAKE_LIVE_RUNS = ("cancel", "hold", "release")


class _ArgumentsDeclared(Exception):
    pass


class _DeclaringParser(Parser):
    """A parser that stops its command as soon as the command starts to parse."""

    def parse_known_args(self, *_: object, **__: object) -> NoReturn:
        raise _ArgumentsDeclared

    parse_known_intermixed_args = parse_known_args


def parser_of(command: str) -> Parser:
    """Return a command's parser with all its arguments declared, without running the command."""
    parser = _DeclaringParser(command, commands.SUMMARIES[command], [])
    with suppress(_ArgumentsDeclared):
        commands.load(command)(parser)
    return parser


def arguments_of(command: str) -> list[Action]:
    return parser_of(command)._actions


def suggest(line: str) -> Words | None:
    """Return the completions of the last word of a line that ends at the cursor. None means file names."""
    *before, prefix = _split(line)
    before = before[2:] if before[1:2] == ["help"] else before[1:]
    found: Words | None = _subcommands(before)
    if command := commands.named(before):
        own = _arguments(command, before[len(command.split()) :], prefix)
        found = found | (own or {}) if found else own
    elif before and before[0] in shims.COMMANDS:
        return None
    return found and {word: meaning for word, meaning in found.items() if word.startswith(prefix)}


def _split(line: str) -> list[str]:
    """Split a line into words as a shell would, allowing a quote that is not closed yet."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *before, prefix = shlex.split(f"{line}.{closing}")  # the dot keeps a last word that is empty
            return [*before, prefix[:-1]]
    return [""]


def _subcommands(before: list[str]) -> Words:
    paths = (name.split() for name in (*commands.SUMMARIES, *shims.COMMANDS))
    following = (path[len(before)] for path in paths if path[: len(before)] == before and path != before)
    return {word: commands.SUMMARIES.get(" ".join([*before, word]), "") for word in following}


def _arguments(command: str, typed: list[str], prefix: str) -> Words | None:
    """Return the options or values that fit after the words already typed for a command."""
    arguments = arguments_of(command)
    options = {name: each for each in arguments for name in each.option_strings}
    positionals = [each for each in arguments if not each.option_strings]
    needs_value = None
    for word in typed:
        if needs_value:
            needs_value = None
        elif word == "--":
            return None
        elif word.startswith("-"):
            needs_value = options[word] if word in options and options[word].nargs != 0 else None
        elif not positionals or positionals[0].nargs == argparse.REMAINDER:
            return None  # the rest is another program's
        elif positionals[0].nargs not in ("*", "+"):
            del positionals[0]
    if needs_value:
        return _values(command, needs_value)
    option, equals, _ = prefix.partition("=")
    if equals and option in options:
        values = _values(command, options[option])
        return values and {f"{option}={word}": meaning for word, meaning in values.items()}
    if prefix.startswith("-") or not positionals:
        return {name: (each.help or "").replace("%%", "%") for name, each in options.items()}
    return None if equals else _values(command, positionals[0])


def _setting_keys(command: str) -> Words | None:
    from rota.model import limits, pools  # imported here, since they would slow every other Tab

    if command == "limits set":
        return {f"{key}=": "" for key in (*limits.KEYS, *limits.TOTAL_KEYS)}
    if command in ("pool add", "pool set"):
        return {f"{key}=": "" for key in pools.KEY_NAMES if key.islower()}  # capitals are placeholders
    return None


def _values(command: str, argument: Action) -> Words | None:
    """Return the values that an argument may take. None means file names."""
    if argument.dest == "settings":
        return _setting_keys(command)
    found = dict.fromkeys(argument.choices, "") if argument.choices else _ask_server(command, argument)
    no_file = argument.option_strings and not re.search("FILE|FOLDER|PATH", str(argument.metavar or "PATH"))
    return {} if found is None and no_file else found


def _ask_server(command: str, argument: Action) -> Words | None:
    """Return the server's ids or names for an argument, or None if it takes nothing that the server knows."""
    if not (source := _source(command, argument)):
        return None
    found: Words = {}

    def ask() -> None:
        with suppress(RotaError, OSError):
            if not (transport := Transport(may_start=False)).address.over_ssh:  # ssh may prompt
                found.update(source(transport))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_SERVER_TIMEOUT)
    return {word: meaning for word, meaning in found.copy().items() if _NEEDS_NO_QUOTES.fullmatch(word)}


def _source(command: str, argument: Action) -> Source | None:
    """Return the function that fetches an argument's values, judging by the argument's name and its command."""
    group, _, verb = command.partition(" ")
    if argument.metavar == "ID" and group != "token":
        return partial(_runs, ended=command not in _TAKE_LIVE_RUNS)
    if argument.option_strings:
        return partial(_named, f"/{argument.dest}s") if argument.dest in _KINDS else None
    if argument.dest != "name" or verb in _CREATING_VERBS:
        return None
    if group in _TAKE_A_RESERVATION:
        return _reservations
    if group == "workflow":
        return partial(_named, "/resources", type=group)
    return partial(_named, f"/{group}s") if group in _KINDS else None


def _named(path: str, transport: Transport, **query: object) -> Words:
    return {each["name"]: "" for each in transport.get(path, **query)}


def _reservations(transport: Transport) -> Words:
    return {name_or_id(run): run["state"] for run in transport.get("/reservations")}


def _runs(transport: Transport, ended: bool) -> Words:
    user = transport.get("/server")["user"]
    runs: list[RunView] = transport.get("/runs", user=user, waiting=_MOST_RUNS)["runs"]
    if ended:
        runs += transport.get("/history", user=user, limit=_MOST_RUNS)
    return {label(run): f"{run['name']}, {run['state']}" for run in runs}
