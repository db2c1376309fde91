"""`rota container`: each step in the life of a reservation, whether or not it has an image."""

from __future__ import annotations

from rota.cli.commands.reservations import reserve
from rota.cli.output import note, print_listing, seconds_between
from rota.client import calls
from rota.client.transport import Transport
from rota.model.words import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.output import SampleView
    from rota.wire.runs import RunView

    class NamedSample(SampleView):
        name: str
        idle_since: str | None


_ALL_HELP = "everyone's, and not only yours"


def container_create(parser: Parser) -> None:
    args, transport, body = reserve.parse_new(parser)
    run = reserve.create(transport, body | {"start": False})
    reserve.print_run(run, args.json)
    note(run["reason"])


def container_start(parser: Parser) -> None:
    reserve.add_wait_flag(parser)
    args, transport = reserve.parse_name(parser), Transport()
    run = reserve.wait_until_started(
        transport, calls.reservation_action(transport, args.name, "start"), not args.no_wait
    )
    reserve.print_run(run, args.json)


def container_attach(parser: Parser) -> int:
    from rota.cli.commands.reservations.exec import ssh

    return ssh(parser)


def container_pause(parser: Parser) -> None:
    _act(parser, "pause")


def container_unpause(parser: Parser) -> None:
    _act(parser, "unpause")


def container_stop(parser: Parser) -> None:
    _act(parser, "stop")


def container_remove(parser: Parser) -> None:
    parser.flag("--force", "-f", help="even if it is running")
    parser.flag("--yes", "-y", help="do not ask before its files are lost")
    args, transport = reserve.parse_name(parser), Transport()
    run: RunView = transport.get(calls.reservation_path(args.name))
    if run["state"] in ("stopped", "pending") or (args.force and not run["ended_at"]):
        reserve.confirm_loss(run, args.yes)
    reserve.report_state(calls.remove_reservation(transport, run["id"], args.force), args.json)


def container_list(parser: Parser) -> None:
    def row(run: RunView) -> list[object]:
        since = run["started_at"] if run["nodes"] else None
        held = since and format_duration(seconds_between(since, None), 2)
        return [
            run["id"],
            run["name"],
            run["user"],
            run["state"],
            run["gpus"] or None,
            run["image"],
            held,
            idle_for(run),
        ]

    parser.flag("--all", "-a", help=_ALL_HELP)
    parser.json_flag()
    args = parser.parse()
    runs: list[RunView] = Transport().get("/reservations", everyone=args.all)
    if runs or args.json:
        print_listing(args.json, runs, ["ID", "NAME", "USER", "STATE", "GPUS", "IMAGE", "HELD FOR", "IDLE FOR"], row)
    else:
        note("There are no reservations. `rota deploy NAME` makes one.")


def container_stats(parser: Parser) -> None:
    def row(use: NamedSample) -> list[object]:
        return [use["run"], use["name"], *usage_cells(use), f"{format_size(use['io_rate'])}/s", idle_for(use)]

    parser.add_argument("name", metavar="NAME", nargs="?", help="or an id (default: all yours that hold an instance)")
    parser.flag("--all", "-a", help=_ALL_HELP)
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    if args.name and args.all:
        parser.error("give either a name or --all")
    if args.name is None:
        runs, samples = transport.get("/reservations", everyone=args.all), transport.get("/samples")
    else:
        runs = [transport.get(calls.reservation_path(args.name))]
        samples = transport.get(calls.run_path(runs[0]["id"], "/samples"))[-1:] if runs[0]["nodes"] else []
    facts = {run["id"]: {name: run[name] for name in ("name", "idle_since")} for run in runs}
    uses = [sample | facts[sample["run"]] for sample in samples if sample["run"] in facts]
    if uses or args.json:
        print_listing(args.json, uses, ["ID", "NAME", "CPUS", "MEMORY", "GPU", "GPU MEMORY", "I/O", "IDLE FOR"], row)
    else:
        note("There is no sample yet. A reservation gives them while it holds an instance.")


def usage_cells(sample: SampleView) -> list[object]:
    """Return a sample's table cells: CPUs, memory, GPU utilisation and GPU memory."""
    use, memory = sample["gpu_utilization"], sample["gpu_memory"]
    gpu = [None if use is None else f"{use:.0f}%", None if memory is None else format_size(memory)]
    return [f"{sample['cpus']:.2f}", format_size(sample["memory"]), *gpu]


def idle_for(run: RunView | NamedSample) -> str | None:
    return format_duration(seconds_between(run["idle_since"], None), 2) if run["idle_since"] else None


def _act(parser: Parser, action: str) -> None:
    args = reserve.parse_name(parser)
    reserve.report_state(calls.reservation_action(Transport(), args.name, action), args.json)
