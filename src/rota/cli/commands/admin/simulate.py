"""`rota simulate`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rota.cli.output import note, print_json, print_table
from rota.cli.parsing import Parser
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import BadInput, NotFound, Refused, quoted
from rota.model.pools import DEFAULT_POOL, Backfill, Pool, QueueOrder
from rota.model.words import counted, format_duration
from rota.simulator.charts import svg_chart, text_chart
from rota.simulator.replay import Figures, Served, measure, replay
from rota.simulator.scenarios import Scenario, scenarios
from rota.simulator.traces.files import read_trace
from rota.simulator.traces.rows import Job, Trace
from rota.simulator.traces.runs import read_runs

_HEADER = ("CPUS", "GPUS", "ORDER", "BACKFILL", "JOBS", "SLOWDOWN", "MEAN WAIT", "LONGEST WAIT", "UTILIZATION")


def simulate(parser: Parser) -> int:
    parser.epilog = "Give several choices, with commas, to compare them: --order fifo,responsive or --gpus 8,+4."
    parser.add_argument("trace", metavar="TRACE", help="an SWF, CSV or `sacct -P` file; or `history`, for this server")
    parser.add_argument("--cpus", metavar="N", help="the machine's CPUs; +N is that many more")
    parser.add_argument("--gpus", metavar="N", help="the machine's GPUs; +N is that many more")
    parser.add_argument("--order", help=f"{', '.join(QueueOrder)} or all (default: fifo, or the pool's own)")
    parser.add_argument("--backfill", help=f"{', '.join(Backfill)} or all (default: conservative, or the pool's own)")
    parser.add_argument("--pool", help="the pool whose history is replayed")
    parser.add_argument("--chart", metavar="FILE.svg", type=Path, help="also write the chart to a file")
    parser.json_flag()
    args = parser.parse()
    if args.chart and (args.chart.suffix.lower() != ".svg" or not args.chart.parent.is_dir()):
        raise BadInput(f"--chart takes a name that ends in .svg, in a folder that exists: {quoted(str(args.chart))}.")

    if args.pool and args.trace != "history":
        parser.error("--pool is only for `rota simulate history`")
    name = args.pool or DEFAULT_POOL
    trace, pool = _history(name) if args.trace == "history" else (read_trace(args.trace), Pool(name))
    if not trace.jobs:
        raise BadInput(f"There is no job in {quoted(args.trace)} that ran and ended.")
    chosen = scenarios(trace, args.cpus, args.gpus, args.order or pool.order, args.backfill or pool.backfill)
    flag, typed, stated = ("--gpus", args.gpus, trace.gpus) if trace.uses_gpus else ("--cpus", args.cpus, trace.cpus)
    if not stated and (typed or "+").lstrip().startswith("+"):
        note(f"The trace does not say what it ran on, so the machine's size is a guess from its load. Give {flag}.")
    jobs = _jobs_that_fit(trace, chosen)
    results = {
        each: measure(_with_progress(replay(jobs, each), len(jobs), _label(each, chosen)), each) for each in chosen
    }

    labelled = {_label(scenario, chosen): figures for scenario, figures in results.items()}
    if args.json:
        skipped = trace.skipped + len(trace.jobs) - len(jobs)
        objects = [figures._asdict() | each._asdict() | {"skipped": skipped} for each, figures in results.items()]
        print_json(objects if len(objects) > 1 else objects[0])
    else:
        print_table(_HEADER, [_row(*result) for result in results.items()])
        if len(results) > 1:
            print(text_chart(labelled, "█" if sys.stdout.encoding.lower() == "utf-8" else "#"))
    if args.chart:
        args.chart.write_text(svg_chart(labelled), encoding="utf-8")
    return 0


def _history(pool: str) -> tuple[Trace, Pool]:
    """Return a trace of the runs that a pool of this server has finished, and the pool's own policy."""
    transport = Transport()
    settings = next((each for each in transport.get("/pools") if each["name"] == pool), None)
    if not settings:
        raise NotFound(f"There is no pool {quoted(pool)}. See `rota pool list`.")
    nodes = [node for node in transport.get("/nodes") if node["pool"] == pool]
    trace = read_runs((run for run in calls.history(transport) if run["pool"] == pool), nodes)
    if not trace.jobs:
        raise BadInput(f"No run in pool {quoted(pool)} has run and ended yet, so there is nothing to replay.")
    return trace, Pool(pool, QueueOrder(settings["order"]), Backfill(settings["backfill"]))


def _jobs_that_fit(trace: Trace, chosen: Sequence[Scenario]) -> list[Job]:
    """Return the jobs that fit every scenario's machine, so that the replays compare like with like."""
    jobs = [job for job in trace.jobs if all(scenario.holds(job) for scenario in chosen)]
    if not jobs:
        raise Refused("Every job in the trace is larger than the machine. Raise --cpus or --gpus.")
    if trace.skipped:
        note(f"Left out {counted(trace.skipped, 'job')} that never ran or had not ended.")
    if too_large := len(trace.jobs) - len(jobs):
        note(f"Left out {counted(too_large, 'job')} larger than the machine.")
    return jobs


def _with_progress(served: Iterable[Served], total: int, label: str) -> Iterable[Served]:
    if not sys.stderr.isatty():
        return served
    from rich.console import Console
    from rich.progress import track

    return track(served, label, total, console=Console(stderr=True), transient=True)


def _label(scenario: Scenario, chosen: Sequence[Scenario]) -> str:
    """Name a scenario by the settings in which it differs from the others."""
    words = (f"{scenario.cpus} CPUs", f"{scenario.gpus} GPUs", scenario.order, f"{scenario.backfill} backfill")
    differing = [word for word, values in zip(words, zip(*chosen, strict=True), strict=True) if len(set(values)) > 1]
    return ", ".join(differing or words[2:])


def _row(scenario: Scenario, figures: Figures) -> tuple[object, ...]:
    return (
        *scenario,
        f"{figures.jobs:,}",
        f"{figures.mean_bounded_slowdown:,.1f}",
        format_duration(figures.mean_wait_seconds, 2),
        format_duration(figures.max_wait_seconds, 2),
        f"{figures.utilization:.0%}",
    )
