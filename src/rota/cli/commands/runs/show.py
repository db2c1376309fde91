"""`rota ls`, `show`, `why`, `logs` and `wait`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from rota.cli.exits import exit_status
from rota.cli.output import local_time, note, plain, print_fields, print_json, print_table, shorten
from rota.cli.parsing import Parser, count
from rota.client import calls
from rota.client.addresses import replaced_home
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.model.words import format_duration, format_money, format_size, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.runs import AttemptView, RunListView, RunView

_DEFAULT_ROWS, _MAX_TASKS = 50, 1000


def ls(parser: Parser) -> None:
    parser.flag("--all", "-a", help="ended runs too")
    parser.add_argument("--user", help="only this person's")
    parser.add_argument(
        "--limit",
        type=count,
        metavar="N",
        help=f"at most N waiting and N ended runs; 0 for all (default: {_DEFAULT_ROWS}, or all with --json)",
    )
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    if (home := replaced_home()) and (args.all or os.path.exists(f"{home}/socket") or _has_spools(home)):
        note("Your runs from before the shared server are listed by `rota personal ls --all`.")
    default_limit = None if args.json else _DEFAULT_ROWS
    limit = default_limit if args.limit is None else args.limit or None
    if args.json and not (limit or args.all or sys.stdout.isatty()):
        # Parsing a long queue only to write it again would double the time.
        listing = transport.fetch("GET", "/runs", None, {"user": args.user}, repeatable=True)
        sys.stdout.buffer.writelines([memoryview(listing)[listing.index(b"[") : listing.rindex(b"]") + 1], b"\n"])
        return
    live: RunListView = transport.get("/runs", user=args.user, waiting=limit)
    ended: list[RunView] = list(calls.history(transport, limit and limit + 1, user=args.user)) if args.all else []
    # A run that ended between the two calls is in both.
    by_id = {run["id"]: run for run in (*live["runs"], *ended[:limit])}
    runs = [by_id[run_id] for run_id in sorted(by_id)]
    if args.json:
        print_json(runs)
    elif runs:
        print_table(("ID", "NAME", "USER", "STATE", "GPUS", "TIME", "REASON"), map(_row, runs), cut=True)
    else:
        note("There are no runs." if args.all else "Nothing is running or waiting. --all lists ended runs too.")
    if live["left_out"]:
        note(f"{live['left_out']:,} more are waiting. --limit 0 lists them all.")
    if limit and len(ended) > limit:
        note("Earlier runs are left out. --limit 0 lists them all.")


def _has_spools(home: str) -> bool:
    return os.path.isdir(f"{home}/spool") and bool(os.listdir(f"{home}/spool"))


def show(parser: Parser) -> None:
    run, as_json = _one_run(parser)
    if as_json:
        print_json(run)
        return
    import shlex

    attempts, cost = run["attempts"], run.get("tasks_cost") or run["cost"]
    used = attempts[-1] if attempts and attempts[-1]["cpu_seconds"] is not None else None
    print_fields(
        {
            "Run": f"{run['id']} (task {label(run)})" if run["array_id"] else run["id"],
            "Name": run["name"],
            "User": run["user"],
            "Team": run["team"],
            "Project": run["project"],
            "State": run["state"],
            "Reason": run["reason"],
            "Progress": _progress(run) if run["state"] == "running" and run["command"] is not None else None,
            "Exit code": run["exit_code"],
            "Command": shlex.join([*filter(None, [run["script"]]), *(run["command"] or ())]),
            "Folder": run["folder"],
            "Shipped": run["shipment"] and ":".join(filter(None, (run["shipment"]["host"], run["shipment"]["folder"]))),
            "Array": run["array"],
            "Failed tasks": listed(_failed_tasks(run), 20) if run["array"] and run["state"] != "completed" else None,
            "Waits for": run["after"],
            "Compute": run["compute"] if run["compute"] != "runnable-default" else None,
            "Image": run["image"],
            "Open ports": ", ".join(map(str, run["publish"])),
            "Pool": run["pool"],
            "Nodes": ", ".join(run["nodes"]),
            "GPUs": _gpus(run) if run["gpus"] else None,
            "Slots": ", ".join(run["slots"]),
            "CPUs": run["cpus"],
            "Memory": format_size(run["memory"]),
            "Time limit": format_duration(run["time"]) if run["time"] else "none",
            "Submitted": local_time(run["submitted_at"]),
            "Expected": local_time(run["estimated_start"]),
            "Started": local_time(run["started_at"]),
            "Ended": local_time(run["ended_at"]),
            "Cost": f"{format_money(cost)} credits" if cost else None,
            "Used": used and _use(used),
            "GPU use": _gpu_use(run) if run["gpus"] and run["started_at"] else None,
            "Idle since": local_time(run["idle_since"]),
            "Kept until": local_time(run["kept_until"]),
            **{f"Attempt {each['number']}": each["reason"] for each in attempts if run["restarts"]},
        }
    )


def why(parser: Parser) -> None:
    run, as_json = _one_run(parser)
    if as_json:
        print_json({name: run[name] for name in ("id", "state", "reason", "estimated_start")})
    else:
        print(plain(_explain(run)))


def logs(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.flag("--follow", "-f", help="go on until the run ends")
    parser.add_argument("--attempt", type=count, metavar="N", help="only this attempt's (default: all, in order)")
    args, transport, printed = parser.parse(), Transport(), 0
    if args.follow:
        _note_if_waiting(transport, args.id)
    for data in calls.logs(transport, args.id, args.follow, args.attempt):
        printed += sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    if not (printed or args.attempt):
        _note_no_output(transport, args.id)


def wait(parser: Parser) -> int:
    parser.add_argument("ids", metavar="ID", nargs="+")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    # A wrong id is refused now, not after hours of waiting for the ones before it.
    known: list[RunView] = [transport.get(calls.run_path(each)) for each in args.ids]
    runs: list[RunView] = [run if run["ended_at"] else calls.wait(transport, run["id"]) for run in known]
    if args.json:
        print_json(runs)
    for run in runs:
        if run["state"] != "completed":
            note(_explain(run))
    return next(filter(None, map(exit_status, runs)), 0)


def label(run: RunView) -> str:
    """Return a run's id as people type it: `1041`, or `1041_3` for a task of an array."""
    return f"{run['array_id']}_{run['array_index']}" if run["array_id"] else str(run["id"])


def run_time(run: RunView) -> str:
    """Return for how long a run has run, and its limit. An array has none of its own."""
    seconds, limit = run.get("run_seconds"), run.get("total_time")
    elapsed = "-" if seconds is None else format_duration(seconds, 2)
    return f"{elapsed}/{format_duration(limit, 2)}" if limit and not run["array"] else elapsed


def _one_run(parser: Parser) -> tuple[RunView, bool]:
    parser.add_argument("id", metavar="ID")
    parser.json_flag()
    args = parser.parse()
    return Transport().get(calls.run_path(args.id)), args.json


def _explain(run: RunView) -> str:
    """Return a sentence or two on a run's state and the reason for it."""
    sentence = f"Run {label(run)} {'ended as' if run['ended_at'] else 'is'} {run['state']}. {run['reason']}"
    if run["array"] and run["state"] == "failed" and (failed := _failed_tasks(run)):
        return f"{sentence} Those that did not complete: {listed(failed)}. See `rota why {run['id']}_{failed[0]}`."
    return sentence


def _note_if_waiting(transport: Transport, name: str) -> None:
    with suppress(RotaError):  # the request for the log will report the error, or wait it out
        run: RunView = transport.get(calls.run_path(name))
        if run["state"] == "pending" and not run["array"]:
            note(_explain(run))


def _note_no_output(transport: Transport, name: str) -> None:
    with suppress(RotaError):  # the log was read, so the command has done its work
        run: RunView = transport.get(calls.run_path(name))
        note(f"There is no output{'' if run['ended_at'] else ' yet'}. {_explain(run)}")


def _row(run: RunView) -> tuple[object, ...]:
    return (
        f"{run['id']}_[{shorten(run['array'], 16)}]" if run["array"] else label(run),
        shorten(run["name"], 24),
        run["user"],
        run["state"],
        _gpus(run) if run["gpus"] else None,
        run_time(run),
        run["reason"],
    )


def _failed_tasks(array: RunView) -> list[int]:
    """Return the indices of an array's tasks that did not complete.

    Only the latest tasks to end are looked at, and a note says so if there are more.
    """
    tasks: list[RunView] = list(calls.history(Transport(), _MAX_TASKS + 1, array=array["id"]))
    if len(tasks) > _MAX_TASKS:
        note(
            f"Only the last {_MAX_TASKS:,} tasks to end are looked at. `rota sacct -X -j {array['id']}` lists them all."
        )
    return sorted(task["array_index"] or 0 for task in tasks[:_MAX_TASKS] if task["state"] != "completed")


def _progress(run: RunView) -> str | None:
    try:
        percent = Transport().get(calls.run_path(run["id"], "/metrics"), points=1)["progress"]
    except RotaError:  # the rest is worth showing while its pool cannot be reached
        return None
    return None if percent is None else f"{percent:.3g}%"


def _use(attempt: AttemptView) -> str:
    cpu, memory = format_duration(attempt["cpu_seconds"] or 0), format_size(attempt["peak_memory"] or 0)
    return f"{cpu} of CPU time; its memory peaked at {memory}"


def _gpu_use(run: RunView) -> str:
    use, peak = run["gpu_utilization"], run["gpu_peak_memory"]
    busy = "no reading of utilisation" if use is None else f"{use:.0f}% busy on average"
    return busy if peak is None else f"{busy}; at most {format_size(peak)} of GPU memory"


def _gpus(run: RunView) -> str:
    return f"{run['gpu_model']}:{run['gpus']}" if run["gpu_model"] else str(run["gpus"])
