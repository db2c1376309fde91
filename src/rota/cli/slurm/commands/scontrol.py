"""`scontrol`. Job scripts call it to expand host lists, so it does that without importing the HTTP client."""

from __future__ import annotations

import os
import sys

from rota.cli.slurm import VERSION
from rota.cli.slurm.arguments import Arguments, unabbreviate
from rota.model.errors import quoted
from rota.model.text import decode
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.errors import Usage

_OPTIONS = "all|a clusters|cluster|M= details|d help|h hide local oneliner|o quiet|Q verbose|v"
_USAGE = """scontrol [OPTIONS] COMMAND

  show job [ID] | node [NAMES] | partition [NAME] | config
  show hostnames [LIST] | hostlist NAMES | hostlistsorted NAMES
  hold IDS | release IDS | requeue IDS | requeuehold IDS
  update JobId=IDS [TimeLimit=[+|-]TIME] [JobName=] [Comment=] [ArrayTaskThrottle=] [Dependency=] [StartTime=]
  update NodeName=NAMES State=DRAIN|RESUME [Reason=]
  ping | version"""
_COMMANDS = ("show", "hold", "uhold", "release", "requeue", "requeuehold", "update", "ping", "version")
_ENTITIES = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "configuration", "reservations")
_HOST_LISTS = ("hostnames", "hostlist", "hostlistsorted")
_MAX_FILE = 4 << 20


def scontrol(arguments: list[str]) -> int:
    given = Arguments("scontrol", _OPTIONS, arguments)
    if given.print_help(_USAGE):
        return 0
    if not given.words:
        raise Usage("Give a command, as in `scontrol show job`. There is no interactive mode.", 1)
    command, words = unabbreviate(given.words[0], _COMMANDS), given.words[1:]
    if command is None:
        return _failed(f"invalid keyword: {given.words[0][:60]}")
    if command != "show":
        given.ignore("details", "it is for show job")
        given.ignore("oneliner", "it is for show")
    if words and command in ("version", "ping"):
        return _failed(f"too many arguments for keyword:{command}")
    if command == "version":
        print(VERSION)
        return 0
    if command == "ping":
        from rota.cli.slurm.server_state import ServerState

        print(f"Slurmctld(primary) at {ServerState().server['url']} is UP")
        return 0
    if not words:
        return _failed(f"too few arguments for keyword:{command}")
    if command == "show":
        return _show(words, "oneliner" in given, "details" in given)
    from rota.cli.slurm.commands import scontrol_update

    complaints = scontrol_update.update(words) if command == "update" else scontrol_update.change_state(command, words)
    return max((_failed(complaint) for complaint in complaints), default=0)


def _show(words: list[str], one_line: bool, details: bool) -> int:
    typed, _, value = words[0].partition("=")
    entity, names = unabbreviate(typed, _ENTITIES + _HOST_LISTS), ",".join(filter(None, [value, *words[1:]]))
    if entity is None:
        return _failed(f"invalid entity:{typed[:60]} for keyword:show")
    if entity in _HOST_LISTS:
        return _show_hosts(entity, names)
    from rota.cli.slurm.commands import scontrol_show

    return scontrol_show.show(entity, names, one_line, details)


def _show_hosts(entity: str, text: str) -> int:
    if entity == "hostnames":
        of_the_job = (os.environ.get(name) for name in ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "ROTA_NODES"))
        text = text or next(filter(None, of_the_job), "")
    elif text.startswith("/"):
        text = _read(text)
    if not (names := hostlists.expand(text)):
        raise Usage("host list is empty", 1)
    if entity == "hostlistsorted":
        names = sorted(set(names), key=lambda name: (name.rstrip("0123456789"), len(name), name))
    print("\n".join(names) if entity == "hostnames" else hostlists.compress(names))
    return 0


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise Usage(f"{quoted(path)} cannot be read: {error.strerror}.", 1) from None
    if len(data) > _MAX_FILE:
        raise Usage(f"A file of host names may hold at most {_MAX_FILE >> 20}M.", 1)
    return decode(data)


def _failed(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
