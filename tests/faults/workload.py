"""What one person does: submits, repeats a submit, cancels and requeues."""

from contextlib import suppress

from rota.client.sockets import NoServer
from rota.model.errors import Refused, RotaError, Unavailable
from tests.faults.evidence import VOLUME_LINES, Ask, Order
from tests.faults.waiting import insist

_MOST_LIVE = 3  # in each pool, so that the queue stays short however slow the machine is
_RECENT = 8

# Dealt like cards, so that a short campaign has each kind too.
_KINDS = (
    *[{}] * 3,
    *[{"bucket": True}] * 2,
    *[{"volume": True}] * 2,
    {"seconds": 3},
    {"straggler": True},
    {"tasks": 4, "at_once": 2},
    {"fate": "failed", "retries": 1},
    {"fate": "timeout", "time": "1s", "seconds": 3600},
)


class User:
    def __init__(self, deployment, person, evidence, chance):
        self._deployment, self._person, self._evidence, self._chance = deployment, person, evidence, chance
        self._pools = ["local"] if person.time else deployment.backends.pools
        self._orders, self._kinds = [], []

    def work(self, over):
        with self._deployment.connect(self._person.name) as self._server:
            while not over.wait(self._chance.uniform(0, 0.4)):
                (act,) = self._chance.choices([self._submit, self._repeat, self._cancel, self._requeue], [8, 1, 1, 2])
                try:
                    act(self._server.get("/runs", user=self._person.name)["runs"])
                except Unavailable:
                    pass
                except RotaError as error:
                    self._evidence.surprises.append(f"{self._person.name} was told: {error}")

    def _submit(self, live):
        pool = self._chance.choice(self._pools)
        if sum(run["pool"] == pool for run in live) < _MOST_LIVE:
            order = self._new_order(pool)
            self._evidence.orders[order.name] = order
            self._send(order)
            self._orders.append(order)

    def _repeat(self, _):
        if self._orders:
            self._send(self._chance.choice(self._orders[-_RECENT:]))

    def _cancel(self, live):
        self._ask("cancel", [run["id"] for run in live])

    def _requeue(self, live):
        recent = [order.ids[0] for order in self._orders[-2:] if not order.tasks]
        self._ask("requeue", [run["id"] for run in live if not run["array"]] + recent)

    def _new_order(self, pool):
        chance, person = self._chance, self._person
        kinds = [kind for kind in _KINDS if not (person.time and "time" in kind)]
        self._kinds = self._kinds or chance.sample(kinds, len(kinds))
        traits = {"seconds": round(chance.uniform(0, 0.5), 2), "time": person.time or chance.choice([None, "1h"])}
        traits |= self._kinds.pop()
        for name in ("bucket", "volume"):
            traits[name] = traits.get(name, False) and pool == "local"
        if (nearby := [each for each in self._orders[-3:] if each.pool == pool]) and chance.random() < 0.25:
            traits["after"] = chance.choice(nearby).ids[0]
        name = f"{person.name}-{len(self._evidence.orders)}"
        return Order(name, person.name, pool, chance.choice([0, 1, 1, 2]), **traits)

    def _send(self, order):
        """Again and again under one key, until it is acknowledged."""
        submission = _submission(order, self._deployment.folder)
        answer = insist(lambda: self._server.post("/runs", submission, repeatable=True), Unavailable)
        order.ids.append(answer["run"]["id"])

    def _ask(self, verb, runs):
        if not runs:
            return
        self._evidence.asks.append(ask := Ask(verb, self._chance.choice(runs)))
        try:
            ask.answer = self._server.post(f"/runs/{ask.run}/{verb}")
        except (NoServer, Refused):
            ask.verb = "nothing"


def log_in_when_asked(deployment, over):
    """A server takes a Slurm login that was cut short for a refused one, and leaves the next try to a person."""
    with deployment.connect() as root:
        while deployment.backends.slurm and not over.wait(1):
            with suppress(RotaError):
                said = str([root.get("/pools"), root.get("/runs")])
                for person in (each for each in deployment.people if f"As {each.name}, run `rota pool login" in said):
                    with deployment.connect(person.name) as server:
                        server.post("/pools/slurm/login")


def _submission(order, folder):
    variables = {
        "PATH": "/usr/bin:/bin",
        "POOL": order.pool,
        "LASTS": order.seconds,
        "STATUS": int(order.fate == "failed"),
        "STRAGGLER": "yes" if order.straggler else "",
        "BUCKET": "/results" if order.bucket else "",
        "VOLUME_LINES": VOLUME_LINES if order.volume else "",
    }
    return {
        "name": order.name,
        "key": order.name,
        "command": ["sh", "job.sh"],
        "folder": str(folder),
        "env": variables,
        "pool": order.pool,
        "gpus": order.gpus,
        "cpus": 1,
        "memory": "256M",
        "time": order.time,
        "retries": order.retries,
        "array": f"1-{order.tasks}%{order.at_once}" if order.tasks else None,
        "after": order.after,
        "buckets": [f"data/{order.name}:/results"] if order.bucket else [],
        "volumes": [f"{order.user}:/volume"] if order.volume else [],
    }
