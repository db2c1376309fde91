"""`rota top`."""

from __future__ import annotations

import io
import math
import os
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress

from rota.cli.commands.admin.machines import slot_memory, slot_model
from rota.cli.commands.reservations.containers import idle_for, usage_cells
from rota.cli.commands.runs.show import label, run_time
from rota.cli.output import local_time, plain, print_json, print_table
from rota.cli.terminals import window
from rota.client.transport import Transport
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.output import SampleView
    from rota.wire.pools import NodeView, SlotView
    from rota.wire.runs import RunListView, RunView

    class Overview(RunListView):
        nodes: list[NodeView]
        samples: list[SampleView]


_REFRESH_SECONDS, _MOST_WAITING, _BAR_WIDTH = 2, 50, 10
_TAKE_SCREEN, _GIVE_SCREEN_BACK = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def top(parser: Parser) -> None:
    parser.epilog = "q leaves it. With no terminal it prints one view."
    parser.flag("--once", help="print one view, and leave")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    view = _fetch_view(transport)
    if args.json:
        print_json(view)
    elif args.once or not (os.isatty(0) and os.isatty(1)):
        print(_render(view), end="")
    else:
        with suppress(KeyboardInterrupt):
            _keep_showing(transport, _render(view))


def _fetch_view(transport: Transport) -> Overview:
    listing: RunListView = transport.get("/runs", waiting=_MOST_WAITING, order="start")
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
            if _wait_for_quit():
                return
            try:
                text = _render(_fetch_view(transport))
            except RotaError as error:
                text = "\n".join(map(plain, str(error).splitlines()))


def _take_screen(restore: ExitStack) -> None:
    """Switch to the alternate screen and read single keys, until `restore` is closed."""
    if sys.platform != "win32":
        import signal
        import termios
        import tty

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        restore.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
        tty.setcbreak(0)
    restore.callback(print, _GIVE_SCREEN_BACK, end="", flush=True)
    print(_TAKE_SCREEN, end="")


def _wait_for_quit() -> bool:
    """Wait for a key or the next refresh, and return whether the user asked to quit."""
    if sys.platform == "win32":
        time.sleep(_REFRESH_SECONDS)
        return False
    import select

    return bool(select.select([0], [], [], _REFRESH_SECONDS)[0]) and os.read(0, 1).lower() in (b"q", b"\x04", b"")


def _render(view: Overview) -> str:
    slots = [(node, slot) for node in view["nodes"] for slot in node["slots"]]
    samples = {sample["run"]: sample for sample in view["samples"]}
    holding = [run for run in view["runs"] if run["nodes"] and run["state"] != "pending"]
    waiting = [run for run in view["runs"] if run["state"] == "pending" or run["array_left"]]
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


def _slot_row(node: NodeView, slot: SlotView) -> list[object]:
    use = slot["utilization"]
    outsiders = [each for each in slot["processes"] if each["name"] and not each["run_id"]]
    holders = [f"run {slot['run']} ({slot['user']})"] if slot["run"] else []
    holders += [f"{each['user']} outside Rota ({each['name']}, pid {each['pid']})" for each in outsiders]
    return [
        node["name"],
        slot["index"],
        slot_model(slot),
        None if use is None else _bar(use),
        slot_memory(slot),
        "; ".join(holders) or slot["trouble"] or node["trouble"] or "free",
    ]


def _bar(percent: int) -> str:
    filled = "|" * math.ceil(percent * _BAR_WIDTH / 100)
    return f"[{filled:{_BAR_WIDTH}}] {percent}%"


def _holder_row(run: RunView, sample: SampleView | None) -> list[object]:
    elapsed = run_time(run)
    use = usage_cells(sample) if sample else [None] * 4
    return [label(run), run["name"][:24], run["user"], run["state"], run["gpus"] or None, elapsed, *use, idle_for(run)]


def _waiting_row(run: RunView) -> list[object]:
    expected = local_time(run["estimated_start"])
    return [label(run), run["name"][:24], run["user"], run["gpus"] or None, expected, run["reason"]]
