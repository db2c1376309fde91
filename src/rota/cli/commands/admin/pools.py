"""`rota pool`, `node` and `offers`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading

from rota.cli.output import note, note_warnings, print_listing
from rota.client.transport import Transport, segment
from rota.model.errors import NotAllowed, Refused, quoted
from rota.model.words import format_money, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.pools import ChangedPoolView, OfferView, PoolView

_SLOW_ADD = 10  # seconds, after which `pool add` says that it is still working

# The keys that `pool add` also takes as flags.
_ENGINE_KEYS = {
    "host": "the login node, as ssh takes it; without it, this machine",
    "partition": "the partitions to use; without it, all",
    "account": "Slurm's account for runs that name none",
    "qos": "for runs that name none",
    "shared": "the folders that the cluster sees as this machine does",
    "folder": "where Rota keeps its files on the cluster",
    "user": "the one account on this machine whose login runs everyone's jobs",
    "contact": "the account on this machine whose login watches the nodes",
    "python": "Python 3.8 or later on the cluster; for a cloud, one on the server that has SkyPilot",
    "containers": "apptainer, singularity or pyxis",
    "poll": "how often Slurm is asked about jobs and nodes",
    "kubeconfig": "a file on the server's machine; without it, the server's own credentials",
    "context": "the kubeconfig's context",
    "namespace": "where the pods go (default: rota)",
    "scratch": "a claim that keeps shipped folders and workspaces",
    "storage-class": "for volumes; without it, the cluster's default",
    "pull-secret": "the secret with which images are pulled",
    "python-image": "lends its Python to images that have none",
    "provider": "the cloud: aws, gcp, azure or runpod",
    "budget": "credits a month, for the whole pool; a cloud pool must have one",
    "machines": "how many it may rent at once (default: 4)",
    "regions": "where it may rent them",
    "types": "which it may rent, as in 'g5.*,p4d.24xlarge'",
    "ssh-from": "the networks that its machines let in (default: the server's public address)",
    "backstop": "how long a machine goes on without its server (default: 1h)",
    "disk": "each machine's (default: 256G)",
    "machine-image": "what its machines boot (default: SkyPilot's Ubuntu)",
    "image": "for runs that name none",
    "setup": "shell commands to run before each job",
}


def pool_list(parser: Parser) -> None:
    def row(pool: PoolView) -> list[object]:
        prices = " ".join(f"{key}={price:.13g}" for key, price in pool["prices"].items() if price or "." in key)
        budget = None if pool["budget"] is None else format_money(pool["budget"])
        return [
            pool["name"],
            pool["engine"],
            "unreachable" if pool["trouble"] else "up",
            pool["order"],
            pool["backfill"],
            ",".join(pool["teams"]) or "(all)",
            budget,
            "see `rota offers`" if pool.get("rents") else prices or "free",
        ]

    header = ["NAME", "ENGINE", "STATE", "ORDER", "BACKFILL", "TEAMS", "BUDGET", "CREDITS AN HOUR"]
    print_listing(parser.parse_json_flag(), Transport().get("/pools"), header, row)


def pool_add(parser: Parser) -> None:
    parser.epilog = "It takes every key of `rota pool set` too, as KEY=VALUE."
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--engine", required=True, help="slurm, kubernetes or cloud")
    for key, text in _ENGINE_KEYS.items():
        parser.add_argument(f"--{key}", help=text)
    args, settings = parser.parse_settings(optional=True)
    flags = {key: value for key in _ENGINE_KEYS if (value := getattr(args, key.replace("-", "_"))) is not None}
    if twice := [key for key in flags if key in settings]:
        parser.error(f"give either --{twice[0]} or {twice[0]}=")
    settings |= flags
    slow = threading.Timer(_SLOW_ADD, note, ["Still trying it. A first pool of its kind may have to install things."])
    if sys.stderr.isatty():
        slow.start()
    try:
        pool: ChangedPoolView = Transport().post(
            "/pools", {"name": args.name, "engine": args.engine, "settings": settings}
        )
    finally:
        slow.cancel()
    note(f"Pool {args.name} is added, but {pool['trouble']}" if pool["trouble"] else f"Pool {args.name} is ready.")
    note_warnings(pool)


def pool_login(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    name, transport = parser.parse().name, Transport()
    path = f"/pools/{segment(name)}/login"
    if command := transport.post(path):
        if not transport.address.home:
            raise Refused("The connection must be opened on the server's machine. Run this there, without ROTA_URL.")
        if not _connect(command) or transport.post(path):
            raise NotAllowed(f"The login to pool {name} failed.")
    note(f"You are logged in to pool {name}.")


def _connect(command: list[str]) -> bool:
    """Run the ssh command that opens a shared connection, and return whether it succeeded.

    ssh prompts on the terminal. The process that it leaves running must outlive the terminal, and must not hold this
    command's pipes, so its output goes to a temporary file.
    """
    os.makedirs(os.path.expanduser("~/.ssh"), 0o700, exist_ok=True)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=None if os.isatty(2) else output
        )
        output.seek(0)
        sys.stderr.write(output.read())
    return not status


def pool_role(parser: Parser) -> None:
    import re
    from pathlib import Path
    from string import Template

    parser.epilog = "For example: rota pool role | kubectl apply -f -"
    parser.add_argument("--namespace", default="rota", help="where the pool's pods will be (default: rota)")
    if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace := parser.parse().namespace):
        parser.error(f"{quoted(namespace)} is not a namespace's name. Use lower-case letters, digits and hyphens")
    print(
        Template(Path(__file__).with_name("kubernetes-role.yaml").read_text()).substitute(namespace=namespace), end=""
    )


def pool_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--force", action="store_true", help="even if it may leave rented machines behind")
    args = parser.parse()
    Transport().delete(f"/pools/{segment(args.name)}", force=args.force or None)


def pool_set(parser: Parser) -> None:
    parser.epilog = (
        "Keys: order (fifo, fairshare, responsive), backfill (conservative, easy, none), depth, teams, budget, "
        "aliases (partitions that mean this pool in Slurm scripts, or *), reclaim (always, wanted), reclaim_jobs, "
        "price.gpu, price.gpu.MODEL, price.cpu, price.memory, price.volume, and those of its engine. "
        "`none` lifts teams, a budget or a price."
    )
    parser.add_argument("name", metavar="NAME")
    args, settings = parser.parse_settings()
    note_warnings(Transport().patch(f"/pools/{segment(args.name)}", settings))


def node_drain(parser: Parser) -> None:
    parser.add_argument("name", metavar="[POOL/]NODE")
    parser.add_argument("--reason", help="shown to those who wait for it")
    args = parser.parse()
    pool, _, node = args.name.rpartition("/")
    Transport().post(f"/nodes/{segment(node)}/drain", pool=pool or None, reason=args.reason)


def node_resume(parser: Parser) -> None:
    parser.add_argument("name", metavar="[POOL/]NODE")
    pool, _, name = parser.parse().name.rpartition("/")
    note_warnings(Transport().post(f"/nodes/{segment(name)}/resume", pool=pool or None))


def offers(parser: Parser) -> None:
    parser.epilog = "A run gets the cheapest machine that holds it. Only one that is --preemptible gets a spot machine."
    parser.add_argument("--gpus", metavar="GPUS", help="only machines with exactly these, as in H100:8")
    parser.add_argument("--pool", metavar="POOL", help="only this pool's")
    parser.json_flag()
    args = parser.parse()
    found: list[OfferView] = Transport().get("/offers", gpus=args.gpus, pool=args.pool)
    if found or args.json:
        header = ["POOL", "TYPE", "REGION", "GPUS", "CPUS", "MEMORY", "TERMS", "CREDITS AN HOUR"]
        print_listing(args.json, found, header, _offer_row)
    elif args.gpus:
        note("No cloud pool has a machine with exactly those GPUs. `rota offers` lists all that they have.")
    elif args.pool:
        note(f"Pool {args.pool} has nothing to rent. `rota pool list` shows its state and prices.")
    else:
        note("No cloud pool has anything to rent. An admin adds one with `rota pool add NAME --engine cloud`.")


def _offer_row(offer: OfferView) -> list[object]:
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
