"""`rota pool` and `node`."""

from __future__ import annotations

from rota.cli.display import note, print_listing
from rota.client.transport import Transport, segment
from rota.model.words import format_money

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json

# The keys that `pool add` also takes as flags.
_ENGINE_KEYS = {"image": "for runs that name none", "setup": "shell commands to run before each job"}


def pool_list(parser: Parser) -> None:
    def row(pool: Json) -> list[object]:
        prices = " ".join(f"{key}={price:g}" for key, price in pool["prices"].items() if price or "." in key)
        budget = None if pool["budget"] is None else format_money(pool["budget"])
        return [
            pool["name"],
            pool["engine"],
            "unreachable" if pool["trouble"] else "up",
            pool["order"],
            pool["backfill"],
            ",".join(pool["teams"]) or "all",
            budget,
            prices or "free",
        ]

    header = ["NAME", "ENGINE", "STATE", "ORDER", "BACKFILL", "TEAMS", "BUDGET", "CREDITS AN HOUR"]
    print_listing(parser.parse_json_flag(), Transport().get("/pools"), header, row)


def pool_add(parser: Parser) -> None:
    parser.epilog = "It takes every key of `rota pool set` too, as KEY=VALUE."
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--engine", required=True, help="slurm")
    for key, text in _ENGINE_KEYS.items():
        parser.add_argument(f"--{key}", help=text)
    args, settings = parser.parse_settings(optional=True)
    settings |= {key: value for key in _ENGINE_KEYS if (value := getattr(args, key.replace("-", "_"))) is not None}
    pool = Transport().post("/pools", {"name": args.name, "engine": args.engine, "settings": settings})
    note(f"Pool {args.name} is added, but {pool['trouble']}" if pool["trouble"] else f"Pool {args.name} is ready.")


def pool_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    Transport().delete(f"/pools/{segment(parser.parse().name)}")


def pool_set(parser: Parser) -> None:
    parser.epilog = (
        "Keys: order (fifo, fairshare, responsive), backfill (conservative, easy, none), depth, teams, budget, "
        "aliases (partitions that mean this pool in Slurm scripts, or *), "
        "price.gpu, price.gpu.MODEL, price.cpu, price.memory. `none` lifts teams, a budget or a price."
    )
    parser.add_argument("name", metavar="NAME")
    args, settings = parser.parse_settings()
    pool = Transport().patch(f"/pools/{segment(args.name)}", settings)
    for model in pool["unused_prices"]:
        if f"price.gpu.{model}" in settings:
            note(f"No GPU of pool {args.name} takes the price of {model} at present. `rota nodes` shows their models.")


def node_drain(parser: Parser) -> None:
    parser.add_argument("name", metavar="NODE")
    parser.add_argument("--reason", help="shown to those who wait for it")
    args = parser.parse()
    Transport().post(f"/nodes/{segment(args.name)}/drain", reason=args.reason)


def node_resume(parser: Parser) -> None:
    parser.add_argument("name", metavar="NODE")
    name = parser.parse().name
    Transport().post(f"/nodes/{segment(name)}/resume")
