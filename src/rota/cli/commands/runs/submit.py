"""`rota run`, `submit` and `shell`. Options go to the server as they were typed."""

from __future__ import annotations

import argparse
import os

from rota.cli.output import note, print_json
from rota.cli.parsing import by_key
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json

_OPTIONS = {
    "name": ("NAME", "what to call it"),
    "gpus": ("GPUS", "for each node: 2, A100:2, 2xA100 or 3g.40gb:1 (default: none)"),
    "cpus": ("N", "for each node (default: the GPUs' share of the node, or 1)"),
    "memory": ("SIZE", "for each node: 512M, 32G (default: the GPUs' share of the node, or 4G)"),
    "time": ("DURATION", "stop it after this long: 90s, 30m, 1d12h; with one, it may start sooner"),
    "nodes": ("N", "how many machines (default: 1)"),
    "pool": ("POOL", "where to run"),
    "spill": ("POOL:WAIT", "move it to that pool once it has waited so long for room, as in aws:30m"),
    "compute": ("COMPUTE", "the choice of nodes to run on; see `rota get -t compute`"),
    "image": ("IMAGE", "the container image to run it in, where the pool can"),
    "team": ("TEAM", "whose limits and credits to use (default: your first)"),
    "project": ("PROJECT", "the project that it is for"),
    "array": ("INDICES", "one task for each index: 0-9, 1,3,5, or 0-99%%4 for four at once"),
    "retries": ("N", "run it again up to N times if it fails"),
}
_LISTS = {
    "mount": ("HOST:PATH[:ro]", "see a folder of the machine at PATH"),
    "volume": ("NAME:PATH[:ro]", "attach a volume; see `rota volume`"),
    "bucket": ("NAME:PATH[:ro]", "see a bucket at PATH; see `rota bucket`"),
    "secret": ("NAME", "set the variable NAME to a secret; see `rota secret`"),
}


def submit(parser: Parser) -> None:
    parser.usage = "rota submit [OPTIONS] (SCRIPT [ARGS] | -- COMMAND [ARGS])"
    parser.flag("--hold", help="do not start it until `rota release`")
    parser.json_flag()
    args, transport, body = parse_options(parser)
    words = body["command"]
    if words and "--" not in parser.arguments[: -len(words)]:
        body |= {"script": calls.script_file(words[0]), "command": words[1:]}
        _warn_of_late_options(words)
    answer = calls.submit(transport, "/runs", body | {"hold": args.hold})
    if args.json:
        print_json(answer["run"])
    else:
        print(answer["run"]["id"])
    for text in answer["warnings"] + answer["notes"]:
        note(text)


def run(parser: Parser) -> int:
    parser.usage = "rota run [OPTIONS] (SCRIPT [ARGS] | -- COMMAND [ARGS])"
    _, transport, body = parse_options(parser)
    words = body["command"]
    if words and "--" not in parser.arguments[: -len(words)]:
        _warn_of_late_options(words)
        if _is_only_a_script(words[0]):
            body |= {"script": calls.script_file(words[0]), "command": words[1:]}
        elif _has_directives(words[0]):
            note(f"The #SBATCH lines of {words[0]} are ignored, since it runs as a program. `rota submit` reads them.")
    return _in_foreground(transport, body | {"attachment": "pipes"})


def shell(parser: Parser) -> int:
    parser.usage = "rota shell [OPTIONS] [-- COMMAND [ARGS]]"
    _, transport, body = parse_options(parser)
    body["name"] = body["name"] or "shell"
    body["ship"] = bool(body["ship"])
    body["command"] = body["command"] or [body.get("environment", {}).get("SHELL") or "bash"]
    if os.isatty(0) and os.isatty(1):
        return _in_foreground(transport, body | {"attachment": "terminal", "window": os.get_terminal_size()[::-1]})
    return _in_foreground(transport, body | {"attachment": "pipes"})


def parse_options(parser: Parser, with_command: bool = True) -> tuple[argparse.Namespace, Transport, Json]:
    """Gives the submission that they make."""
    options = {name: each for name, each in _OPTIONS.items() if with_command or name not in ("array", "retries")}
    for name, (metavar, text) in options.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text)
    parser.add_argument("--after", metavar="ID", action="append", default=[], help="wait for this run to complete")
    parser.add_argument("--env", metavar="KEY=VALUE", action="append", default=[], help="set a variable")
    for name, (metavar, text) in _LISTS.items():
        read = _from_here if name == "mount" else str
        parser.add_argument(f"--{name}", metavar=metavar, action="append", type=read, help=text)
    parser.add_argument("--publish", metavar="PORT", action="append", help="open one of its ports to everyone")
    parser.flag("--preemptible", help="borrow idle GPUs beyond your limit, and be requeued when they are needed")
    parser.add_argument("--key", help="submitting again with the same key gives the same run")
    if with_command:
        ship_help = "run in a copy of this folder, or never (default: where the pool cannot see it)"
        parser.add_argument("--ship", action=argparse.BooleanOptionalAction, help=ship_help)
        parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    else:
        parser.set_defaults(ship=False, words=[])
    args, transport = parser.parse(), Transport()
    return (
        args,
        transport,
        {
            **calls.context(transport),
            "ship": args.ship,
            "preemptible": args.preemptible,
            **{name: getattr(args, name) for name in options},
            **{f"{name}s": getattr(args, name) for name in _LISTS if getattr(args, name)},
            **({"publish": args.publish} if args.publish else {}),
            "command": args.words[args.words[:1] == ["--"] :],
            "after": ",".join(args.after) if args.after else None,
            "env": by_key(map(_variable, args.env)),
            "key": args.key or calls.new_key(),
        },
    )


def _warn_of_late_options(words: list[str]) -> None:
    own = {f"--{name}" for name in (*_OPTIONS, *_LISTS, "after", "hold", "preemptible", "publish")}
    if late := next((word for word in words[1:] if word.partition("=")[0] in own), None):
        note(f"{late} comes after {words[0]}, so it is the script's. Rota's own options go before it.")


def _is_only_a_script(name: str) -> bool:
    """A file that a shell could not run by that name."""
    places = [""] if "/" in name else os.get_exec_path()
    return os.path.isfile(name) and not any(os.access(os.path.join(place, name), os.X_OK) for place in places)


def _has_directives(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return b"\n#SBATCH" in file.read(4096)


def _from_here(mount: str) -> str:
    source, colon, rest = mount.strip().partition(":")
    return f"{os.path.abspath(os.path.expanduser(source))}:{rest}" if source and colon else mount


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise BadInput(f"--env: {quoted(text)} has no value, here or in your environment. Write it like KEY=VALUE.")
    return name, value if equals else os.environ[name]


def _in_foreground(transport: Transport, body: Json) -> int:
    answer = calls.submit(transport, "/runs", body)
    # Loaded while the job starts.
    from rota.cli.commands.runs.foreground import Foreground

    for text in answer["warnings"] + (answer["notes"] if os.isatty(2) else []):  # else stderr is the job's alone
        note(text)
    return Foreground(transport, answer["run"], body["attachment"] == "terminal").follow()
