"""`rota exec` and `rota ssh`."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress

from rota.cli.output import note
from rota.cli.terminals import LINUX_SIGINT, make_raw, read_input, window
from rota.client.calls import run_path
from rota.client.exec import Command
from rota.client.ssh_tunnel import write_all
from rota.client.transport import Transport
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.runs import RunView

NAME_HELP = "a reservation's name, or the id of any run of yours"
_ENDED_BY_A_STOP = (129, 137, 143)  # the statuses for SIGHUP, SIGKILL and SIGTERM


def exec(parser: Parser) -> int:  # noqa: A001
    parser.usage = "rota exec [OPTIONS] NAME -- COMMAND..."
    args, words = _parse(parser)
    if not words:
        parser.error(f"there is no command. Put one after --, or use `rota ssh {args.name}` for a shell")
    return _run_remotely(args, {"command": words}, terminal=os.isatty(0) and os.isatty(1))


def ssh(parser: Parser) -> int:
    parser.usage = "rota ssh [OPTIONS] NAME [-- LINE]"
    parser.epilog = "As with ssh, a LINE goes to your shell there. For OpenSSH itself, run `rota ssh-config`."
    args, words = _parse(parser)
    return _run_remotely(args, {"line": " ".join(words) or None}, terminal=os.isatty(0) and not words)


def _parse(parser: Parser) -> tuple[Namespace, list[str]]:
    """Return Rota's own arguments, and the command: everything after --, or from the first word after the name."""
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("--env", "-e", metavar="K=V", action="append", default=[], help="set a variable, or pass on K")
    parser.add_argument("--tty", "-t", action="store_true", default=None, help="give it a terminal")
    parser.add_argument("--no-tty", "-T", dest="tty", action="store_false", default=None, help="give it pipes")
    given, named, at = parser.arguments, False, 0
    while at < len(given) and given[at] != "--" and (given[at].startswith("-") or not named):
        named |= not given[at].startswith("-")
        at += 2 if given[at] in ("--env", "-e") else 1
    parser.arguments = given[:at]
    command = given[at:]
    return parser.parse(), command[1:] if command[:1] == ["--"] else command


def _run_remotely(args: Namespace, request: Json, terminal: bool) -> int:
    """Run a command or a shell in a run, connected to this terminal or these pipes, and return its status."""
    terminal = terminal if args.tty is None else args.tty
    variables = {"TERM": os.environ.get("TERM", "xterm")} if terminal else {}
    is_interactive_shell = terminal and not any(request.values())
    if is_interactive_shell:
        variables["debian_chroot"] = args.name  # Debian's and Ubuntu's shell prompts begin with this
    for name, equals, value in (text.partition("=") for text in args.env):
        if equals or name in os.environ:
            variables[name] = value if equals else os.environ[name]
        else:
            note(f"--env {name} is ignored: it has no value, here or in your environment.")
    request |= {"variables": variables, "window": window() if terminal else None}
    command = Command(Transport(), args.name, request)
    if is_interactive_shell:
        note(f"You are in {args.name}. `exit` leaves it running.")

    def send(message: Json) -> None:
        """Send a message from a new thread, since the signal handler that calls this may have interrupted a send."""
        threading.Thread(target=command.send, args=[message], daemon=True).start()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one hangs up
        send({"signal": LINUX_SIGINT})

    with ExitStack() as restore:
        if terminal and os.isatty(0) and sys.platform != "win32":
            make_raw(restore)
            signal.signal(signal.SIGWINCH, lambda *_: send({"window": window()}))
            signal.signal(signal.SIGTERM, lambda number, _: _exit_on_signal(restore, number))
        signal.signal(signal.SIGINT, interrupt)
        command.feed(read_input)
        status = command.follow(write_all)
    if status in _ENDED_BY_A_STOP:
        _note_if_stopped(args.name)
    return status


def _note_if_stopped(name: str) -> None:
    with suppress(RotaError):
        run: RunView = Transport().get(run_path(name))
        if run["state"] not in ("running", "paused"):
            note("")  # the cursor is still after a prompt
            note(f"{name}: {run['reason']}")


def _exit_on_signal(restore: ExitStack, number: int) -> None:
    restore.close()
    os._exit(128 + number)
