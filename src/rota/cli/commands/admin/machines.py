"""`rota nodes`, `server enforce` and `doctor`."""

from __future__ import annotations

from rota.cli.output import note, one_line, plain, print_json, print_table
from rota.cli.parsing import count
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any

    from rota.cli.parsing import Parser
    from rota.wire.pools import NodeView, SlotView
    from rota.wire.server import CheckView

_ANSWER_TIMEOUT = 90


def nodes(parser: Parser) -> int:
    parser.json_flag()
    args = parser.parse()
    found: list[NodeView] = Transport().get("/nodes")
    if args.json:
        print_json(found)
        return 0
    print_table(("NODE", "POOL", "STATE", "GPUS HELD", "CPUS HELD", "MEMORY HELD"), map(_node_row, found))
    if slots := [_slot_row(node, slot) for node in found for slot in node["slots"]]:
        print()
        print_table(("NODE", "GPU", "MODEL", "BUSY", "MEMORY", "HOLDER"), slots)
    for node in found:
        if node["taints"]:
            print(plain(f"{node['name']}: It takes only work that tolerates {', '.join(node['taints'])}."))
        for text in node["notes"]:
            print(plain(f"{node['name']}: {text}"))
    return 0


def server_enforce(parser: Parser) -> None:
    parser.add_argument("state", choices=("on", "off"))
    parser.add_argument("--cgroup", metavar="NAME", help="the one that holds logins (default: user.slice)")
    args = parser.parse()
    if args.cgroup and args.state == "off":
        parser.error("--cgroup is only for `on`; `off` opens whichever cgroup was closed")
    Transport().post("/server/enforce", repeatable=True, on=args.state == "on", cgroup=args.cgroup)
    if args.state == "on":
        note("The GPUs are closed to plain logins. A process that has one open keeps it.")
        note("`rota shell --gpus 1` gives someone a GPU, and `rota doctor` lists who can get round this.")
    else:
        note("The GPUs are open to plain logins.")


def doctor(parser: Parser) -> int:
    parser.flag("--test", help="prove a pool with small real jobs, in about a minute")
    parser.add_argument("--pool", help="the pool to test (default: the first, which is this machine)")
    parser.add_argument("--wait", type=count, metavar="SECONDS", help="for a job to start (default: 45; a cloud, 900)")
    parser.flag("--yes", "-y", help="rent a machine for the test without asking")
    parser.json_flag()
    args = parser.parse()
    if args.test:
        return _test_pool(args)
    if args.pool is not None or args.wait is not None or args.yes:
        parser.error("--pool, --wait and --yes are only for --test")
    checks: list[CheckView]
    try:
        checks = Transport().get("/doctor")
    except RotaError as error:
        failure: Any = {"name": "Server", "status": "error", "detail": one_line(error), "mend": None}
        checks = [failure]
    if args.json:
        print_json(checks)
    else:
        rows, last_fix = [], None
        for check in checks:
            rows.append((check["status"], check["name"], check["detail"]))
            if fix := check.get("mend"):
                rows.append(("", "", "The same step fixes this." if fix == last_fix else fix))
            last_fix = fix
        print_table(("STATE", "CHECK", "FINDING"), rows)
    return int(any(check["status"] == "error" for check in checks))


def _test_pool(args: Namespace) -> int:
    import signal
    import socket

    from rota.cli.prompts import can_ask, confirm
    from rota.client.pool_test.run import PoolTest

    socket.setdefaulttimeout(_ANSWER_TIMEOUT)
    for name in ("SIGTERM", "SIGHUP"):  # so that the jobs are cleared away, as after Ctrl-C
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    test = PoolTest(Transport(), args.pool, args.wait)
    report = test.run(args.yes or bool(test.rental and can_ask() and confirm(f"{test.rental} Go on?")), note)
    if args.json:
        print_json(report)
    else:
        rows = [(each["status"], each["name"], each["detail"]) for each in report["checks"]]
        print_table(("STATE", "CHECK", "FINDING"), rows)
    return int(not report["passed"])


def _node_row(node: NodeView) -> tuple[object, ...]:
    return (
        node["name"],
        node["pool"],
        node["state"],
        f"{sum(slot['run'] is not None for slot in node['slots'])}/{len(node['slots'])}",
        f"{node['cpus_held']}/{node['cpus']}",
        f"{format_size(node['memory_held'])}/{format_size(node['memory'])}",
    )


def _slot_row(node: NodeView, slot: SlotView) -> tuple[object, ...]:
    holder = [f"run {slot['run']} ({slot['user']})"] if slot["run"] else []
    if slot["trouble"]:
        holder.append(f"skipped: {slot['trouble']}")
    return (
        node["name"],
        slot["index"],
        slot_model(slot),
        None if slot["utilization"] is None else f"{slot['utilization']}%",
        slot_memory(slot),
        "; ".join(holder) or "free",
    )


def slot_model(slot: SlotView) -> str:
    return " ".join(filter(None, [slot["model"], slot["profile"], "(simulated)" if slot["simulated"] else None]))


def slot_memory(slot: SlotView) -> object:
    return slot["memory_total"] and f"{format_size(slot['memory_used'] or 0)}/{format_size(slot['memory_total'])}"
