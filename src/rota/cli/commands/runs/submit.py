"""`rota run`, `submit` and `shell`. Options go to the server as they were typed."""

from __future__ import annotations

import argparse
import os

from rota.cli.output import note, print_json
from rota.cli.parsing import by_key
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import BadInput, quoted
from rota.wire.options import JOINED, LIST, OPTIONS, SWITCH, TEXT, VARIABLES, YES_OR_NO

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.options import Option
    from rota.wire.runs import SubmittedView


def submit(parser: Parser) -> None:
    parser.usage = "rota submit [OPTIONS] (SCRIPT [ARGS] | -- COMMAND [ARGS])"
    parser.json_flag()
    args, transport, body = parse_options(parser, "submit")
    words = body["command"]
    if words and "--" not in parser.arguments[: -len(words)]:
        body |= {"script": calls.script_file(words[0]), "command": words[1:]}
        _warn_of_late_options(words)
    answer: SubmittedView = calls.submit(transport, "/runs", body)
    if args.json:
        print_json(answer["run"])
    else:
        print(answer["run"]["id"])
    for text in answer["warnings"] + answer["notes"]:
        note(text)


def run(parser: Parser) -> int:
    parser.usage = "rota run [OPTIONS] (SCRIPT [ARGS] | -- COMMAND [ARGS])"
    _, transport, body = parse_options(parser, "run")
    words = body["command"]
    if words and "--" not in parser.arguments[: -len(words)]:
        _warn_of_late_options(words)
        if _is_unrunnable_file(words[0]):
            body |= {"script": calls.script_file(words[0]), "command": words[1:]}
        elif _has_directives(words[0]):
            note(f"The #SBATCH lines of {words[0]} are ignored, since it runs as a program. `rota submit` reads them.")
    return _in_foreground(transport, body | {"attachment": "pipes"})


def shell(parser: Parser) -> int:
    parser.usage = "rota shell [OPTIONS] [-- COMMAND [ARGS]]"
    _, transport, body = parse_options(parser, "shell")
    body["name"] = body["name"] or "shell"
    body["ship"] = bool(body["ship"])
    body["command"] = body["command"] or [body.get("environment", {}).get("SHELL") or "bash"]
    if os.isatty(0) and os.isatty(1):
        return _in_foreground(transport, body | {"attachment": "terminal", "window": os.get_terminal_size()[::-1]})
    return _in_foreground(transport, body | {"attachment": "pipes"})


def parse_options(parser: Parser, command: str) -> tuple[argparse.Namespace, Transport, Json]:
    """Parse the submit options that a command takes. Return the arguments, a transport and the submission."""
    options = [option for option in OPTIONS if command in option.commands]
    for option in options:
        _add_option(parser, option)
    if command == "reserve":
        parser.set_defaults(words=[])
    else:
        parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args, transport = parser.parse(), Transport()

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    body = {**calls.context(transport), "ship": False, "command": words}
    for option in options:
        value = getattr(args, option.flag[2:].replace("-", "_"))
        if option.kind == JOINED:
            body[option.name] = ",".join(value) if value else None
        elif option.kind == VARIABLES:
            body[option.name] = by_key(map(_variable, value or ()))
        elif option.kind != LIST or value:
            body[option.name] = value
    body["key"] = body["key"] or calls.new_key()
    return args, transport, body


def _add_option(parser: Parser, option: Option) -> None:
    text = option.help.replace("%", "%%")
    if option.kind == TEXT:
        parser.add_argument(option.flag, metavar=option.metavar, help=text)
    elif option.kind == SWITCH:
        parser.flag(option.flag, help=text)
    elif option.kind == YES_OR_NO:
        parser.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=text)
    else:
        read = _absolute_mount if option.name == "mounts" else str
        parser.add_argument(option.flag, metavar=option.metavar, action="append", type=read, help=text)


def _warn_of_late_options(words: list[str]) -> None:
    """Warn if one of Rota's options comes after the script's name, where it goes to the script."""
    own = {option.flag for option in OPTIONS} - {"--env", "--key", "--ship"}
    if late := next((word for word in words[1:] if word.partition("=")[0] in own), None):
        note(f"{late} comes after {words[0]}, so it is the script's. Rota's own options go before it.")


def _is_unrunnable_file(name: str) -> bool:
    """Return whether the name is a file that a shell could not run by that name, so it must be sent as a script."""
    places = [""] if "/" in name else os.get_exec_path()
    return os.path.isfile(name) and not any(os.access(os.path.join(place, name), os.X_OK) for place in places)


def _has_directives(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return b"\n#SBATCH" in file.read(4096)


def _absolute_mount(mount: str) -> str:
    source, colon, rest = mount.strip().partition(":")
    return f"{os.path.abspath(os.path.expanduser(source))}:{rest}" if source and colon else mount


def _variable(text: str) -> tuple[str, str]:
    """Parse --env's KEY=VALUE. A bare KEY takes its value from this process's environment."""
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise BadInput(f"--env: {quoted(text)} has no value, here or in your environment. Write it like KEY=VALUE.")
    return name, value if equals else os.environ[name]


def _in_foreground(transport: Transport, body: Json) -> int:
    answer: SubmittedView = calls.submit(transport, "/runs", body)
    # Imported only now, so that the import overlaps the job's start.
    from rota.cli.commands.runs.foreground import Foreground

    notes = answer["notes"] if os.isatty(2) else []  # a redirected stderr is kept for the job's own output
    for text in answer["warnings"] + notes:
        note(text)
    return Foreground(transport, answer["run"], body["attachment"] == "terminal").follow()
