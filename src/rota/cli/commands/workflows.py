"""`rota workflow`. A workflow itself is made by `rota apply`."""

from __future__ import annotations

from collections import Counter

from rota.cli.output import local_time, note, print_json, print_listing, print_table, seconds_between
from rota.client.transport import Transport, segment
from rota.model.words import format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rota.cli.parsing import Parser
    from rota.wire.manifests import ExecutionView

_LONG_POLL = 60


def workflow_start(parser: Parser) -> int:
    return _start(parser, rerun=False)


def workflow_rerun(parser: Parser) -> int:
    return _start(parser, rerun=True)


def workflow_stop(parser: Parser) -> None:
    args, path = _parse(parser)
    stopped: list[ExecutionView] = Transport().post(f"{path}/stop", repeatable=True)
    if args.json:
        print_json(stopped)
    else:
        numbers = ", ".join(str(each["number"]) for each in stopped)
        note(f"Stopped execution {numbers}." if stopped else "Nothing of it is under way.")


def workflow_wait(parser: Parser) -> int:
    args, path = _parse(parser)
    transport = Transport()
    return _wait_and_report(transport, path, transport.get(f"{path}/execution"), args.json)


def workflow_history(parser: Parser) -> None:
    args, path = _parse(parser)
    header = ["EXECUTION", "CAUSE", "STATE", "STARTED", "TOOK", "STEPS"]
    print_listing(args.json, Transport().get(f"{path}/executions"), header, _row)


def _parse(parser: Parser) -> tuple[Namespace, str]:
    """Parse the command line, and return the arguments and the workflow's API path."""
    parser.add_argument("name", metavar="NAME")
    parser.json_flag()
    args = parser.parse()
    return args, f"/workflows/{segment(args.name)}"


def _start(parser: Parser, rerun: bool) -> int:
    parser.flag("--wait", help="wait for it to end, and exit with 1 unless it completes")
    args, path = _parse(parser)
    transport = Transport()
    execution: ExecutionView = transport.post(f"{path}/start", rerun=rerun)
    if args.wait:
        return _wait_and_report(transport, path, execution, args.json)
    _print(execution, args.json)
    return 0


def _wait_and_report(transport: Transport, path: str, execution: ExecutionView, as_json: bool) -> int:
    while not execution["ended_at"]:
        execution = transport.get(f"{path}/execution", number=execution["number"], wait=_LONG_POLL)
    _print(execution, as_json)
    if execution["state"] != "completed":
        name = execution["workflow"]
        if failed := next((step for step in execution["steps"] if step["state"] == "failed"), None):
            note(f"`rota logs {failed['run']}` has the output of step {failed['name']}.")
        note(f"Workflow {name} ended as {execution['state']}. `rota workflow rerun {name}` goes on from there.")
    return int(execution["state"] != "completed")


def _print(execution: ExecutionView, as_json: bool) -> None:
    if as_json:
        print_json(execution)
    else:
        rows = ([step["name"], step["state"], step["run"], step["reason"]] for step in execution["steps"])
        print_table(["STEP", "STATE", "RUN", "REASON"], rows, cut=True)


def _row(execution: ExecutionView) -> list[object]:
    took = format_duration(seconds_between(execution["started_at"], execution["ended_at"]), 2)
    tally = Counter(step["state"] for step in execution["steps"])
    steps = ", ".join(f"{count} {state}" for state, count in tally.items())
    return [
        execution["number"],
        execution["cause"],
        execution["state"],
        local_time(execution["started_at"]),
        took,
        steps,
    ]
