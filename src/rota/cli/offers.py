"""`rota offers`."""

from __future__ import annotations

from rota.cli.display import note, print_listing
from rota.client.transport import Transport
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json


def offers(parser: Parser) -> None:
    parser.epilog = "A run gets the cheapest machine that holds it. Only one that is --preemptible gets a spot machine."
    parser.add_argument("--gpus", metavar="GPUS", help="only machines with exactly these, as in H100:8")
    parser.add_argument("--pool", metavar="POOL", help="only this pool's")
    parser.json_flag()
    args = parser.parse()
    found = Transport().get("/offers", gpus=args.gpus, pool=args.pool)
    if found or args.json:
        header = ["POOL", "TYPE", "REGION", "GPUS", "CPUS", "MEMORY", "TERMS", "CREDITS AN HOUR"]
        print_listing(args.json, found, header, _row)
    elif args.gpus:
        note("No cloud pool has a machine with exactly those GPUs. `rota offers` lists all that they have.")
    elif args.pool:
        note(f"Pool {args.pool} has nothing to rent. `rota pool list` shows its state and prices.")
    else:
        note("No cloud pool has anything to rent. An admin adds one with `rota pool add NAME --engine cloud`.")


def _row(offer: Json) -> list[object]:
    return [
        offer["pool"],
        offer["type"],
        offer["region"],
        f"{offer['gpu_model']}:{offer['gpus']}" if offer["gpus"] else None,
        f"{offer['cpus']:g}",
        format_size(offer["memory"]),
        "spot" if offer["spot"] else "on demand",
        f"{offer['price']:.3f}",
    ]
