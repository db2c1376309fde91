"""`rota top`."""

from __future__ import annotations

import io
import os
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress

from rota.cli.commands.reservations.containers import figures, idle
from rota.cli.commands.runs.show import label
from rota.cli.output import local_time, plain, print_json, print_table, seconds_between
from rota.cli.terminals import window
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.model.words import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json

_EVERY, _WAITING, _BAR = 2, 50, 10
_TAKE_SCREEN, _GIVE_SCREEN_BACK = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def top(parser: Parser) -> None:
    parser.epilog = "q leaves it. With no terminal it prints one view."
    parser.flag("--once", help="print one view, and leave")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    view = _look(transport)
    if args.json:
        print_json(view)
    elif args.once or not (os.isatty(0) and os.isatty(1)):
        print(_text(view), end="")
    else:
        with suppress(KeyboardInterrupt):
            _keep_showing(transport, _text(view))


def _look(transport: Transport) -> Json:
    listing = transport.get("/runs", waiting=_WAITING)
    return {"nodes": transport.get("/nodes"), **listing, "samples": transport.get("/samples")}


def _keep_showing(transport: Transport, text: str) -> None:
    with ExitStack() as restore:
        _take_screen(restore)
        while True:
            rows, columns = window()
            lines = text.splitlines()
            if len(lines) >= rows > 2:
                lines[rows - 2 :] = [f"... and {len(lines) - rows + 2} more lines. `rota top --once` prints all."]
            frame = "".join(f"{_CLEAR_LINE}{line[: columns or None]}\n" for line in lines)
            print(_HOME + frame + _CLEAR_BELOW, end="", flush=True)
            if _asked_to_leave():
                return
            try:
                text = _text(_look(transport))
            except RotaError as error:
                text = "\n".join(map(plain, str(error).splitlines()))


def _take_screen(restore: ExitStack) -> None:
    if sys.platform != "win32":
        import signal
        import termios
        import tty

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        restore.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
        tty.setcbreak(0)
    restore.callback(print, _GIVE_SCREEN_BACK, end="", flush=True)
    print(_TAKE_SCREEN, end="")


def _asked_to_leave() -> bool:
    """Waits until it is time to look again."""
    if sys.platform == "win32":
        time.sleep(_EVERY)
        return False
    import select

    return bool(select.select([0], [], [], _EVERY)[0]) and os.read(0, 1).lower() in (b"q", b"\x04", b"")


def _text(view: Json) -> str:
    slots = [(node, slot) for node in view["nodes"] for slot in node["slots"]]
    samples = {sample["run"]: sample for sample in view["samples"]}
    holding = [run for run in view["runs"] if run["nodes"] and run["state"] != "pending"]
    waiting = [run for run in view["runs"] if run["state"] == "pending"]
    tables = {
        ("NODE", "GPU", "MODEL", "BUSY", "MEMORY", "HOLDER"): [_slot_row(*each) for each in slots],
        ("RUN", "NAME", "USER", "STATE", "GPUS", "TIME", "CPUS", "MEMORY", "GPU", "GPU MEMORY", "IDLE FOR"): [
            _holder_row(run, samples.get(run["id"])) for run in holding
        ],
        ("WAITING", "NAME", "USER", "GPUS", "EXPECTED", "REASON"): list(map(_waiting_row, waiting)),
    }
    held = sum(slot["run"] is not None for _, slot in slots)
    with redirect_stdout(io.StringIO()) as page:
        queue = f"{len(holding):,} running, {len(waiting) + view['left_out']:,} waiting"
        print(f"{time.strftime('%H:%M:%S')}  {held} of {len(slots)} GPUs held; {queue}")
        for header, rows in tables.items():
            if rows:
                print()
                print_table(header, rows)
    return page.getvalue()


def _slot_row(node: Json, slot: Json) -> list[object]:
    use = slot["utilization"]
    outsiders = [each for each in slot["processes"] if each["name"] and not each["run_id"]]
    holders = [f"run {slot['run']} ({slot['user']})"] if slot["run"] else []
    holders += [f"{each['user']} outside Rota ({each['name']}, pid {each['pid']})" for each in outsiders]
    return [
        node["name"],
        slot["index"],
        " ".join(filter(None, [slot["model"], slot["profile"], slot["simulated"] and "(simulated)"])),
        None if use is None else f"[{'|' * -(-use * _BAR // 100):{_BAR}}] {use}%",
        slot["memory_total"] and f"{format_size(slot['memory_used'])}/{format_size(slot['memory_total'])}",
        "; ".join(holders) or slot["trouble"] or node["trouble"] or "free",
    ]


def _holder_row(run: Json, sample: Json | None) -> list[object]:
    elapsed = format_duration(seconds_between(run["started_at"], None), 2) if run["started_at"] else "-"
    elapsed += f"/{format_duration(run['time'], 2)}" if run["time"] else ""
    use = figures(sample) if sample else [None] * 4
    return [label(run), run["name"][:24], run["user"], run["state"], run["gpus"] or None, elapsed, *use, idle(run)]


def _waiting_row(run: Json) -> list[object]:
    expected = local_time(run["estimated_start"])
    return [label(run), run["name"][:24], run["user"], run["gpus"] or None, expected, run["reason"]]
