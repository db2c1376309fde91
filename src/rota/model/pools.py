"""A pool's settings, its computes, and the aliases of pools and teams.

A compute is a named choice of nodes, by selectors and tolerations that mean what they do in Kubernetes. Aliases are
other names, which let scripts that were written for another cluster run unchanged.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Protocol, TypeVar

from rota.model.credits import Prices, parse_credits, parse_price, write_credits
from rota.model.errors import BadInput, NotAllowed, quoted
from rota.model.people import UNKNOWN_TEAM
from rota.model.units import parse_count
from rota.model.words import listed

DEFAULT_POOL = "local"
# The keys that every pool has.
KEY_NAMES = (
    *("order", "backfill", "depth", "reclaim", "reclaim_jobs", "teams", "aliases", "budget"),
    *("price.gpu", "price.gpu.MODEL", "price.cpu", "price.memory", "price.volume"),
)
KEYS = ", ".join(KEY_NAMES)
MAX_SETTING = 64 << 10
ANY_NAME = "*"  # an alias that matches every name that nothing else has
MAX_ALIASES = 100
Choice = TypeVar("Choice", bound=StrEnum)


class QueueOrder(StrEnum):
    FIFO = "fifo"
    FAIRSHARE = "fairshare"
    RESPONSIVE = "responsive"


class Backfill(StrEnum):
    CONSERVATIVE = "conservative"
    EASY = "easy"
    NONE = "none"


class IdleStopRule(StrEnum):
    """When a run that has passed its idle_timeout is stopped."""

    ALWAYS = "always"
    WANTED = "wanted"  # only while someone waits for what it holds


@dataclass(frozen=True, slots=True)
class Pool:
    name: str
    order: QueueOrder = QueueOrder.FIFO
    backfill: Backfill = Backfill.CONSERVATIVE
    depth: int = 100  # how many waiting runs conservative backfill promises a start
    prices: Prices = field(default_factory=Prices)
    teams: tuple[str, ...] = ()  # the teams that may use it; with none, anyone may
    budget: int | None = None  # for a month of everyone's work
    aliases: tuple[str, ...] = ()
    drained: Mapping[str, str] = field(default_factory=dict)  # the reason for each drained node
    engine: str = DEFAULT_POOL
    options: Mapping[str, str] = field(default_factory=dict)  # the engine's own keys, which it checks
    added_by: int | None = None  # the uid of that admin; never root's on a shared server
    image: str | None = None  # for runs that name none
    setup: str | None = None  # shell commands that come before each job, in its environment
    reclaim: IdleStopRule = IdleStopRule.ALWAYS
    reclaim_jobs: bool = False  # idle_timeout applies to batch jobs with GPUs too
    server_node: str | None = None  # its node that is the server's machine, remembered for when it does not answer

    def checked_teams(self) -> tuple[str, ...]:
        """Return the teams that may use it. Refuses if they were lost with a damaged record."""
        if UNKNOWN_TEAM in self.teams:
            raise NotAllowed(
                f"Pool {self.name} is closed, because its record was damaged.\n"
                f"An admin opens it with `rota pool set {self.name} teams=TEAM,...`, or `teams=none` for everyone."
            )
        return self.teams

    def first_allowed(self, teams: Sequence[str]) -> str | None:
        """Return the first of these teams that may use the pool."""
        open_to = self.checked_teams()
        return next((each for each in teams if each in open_to or not open_to), None)

    def open_to_member_of(self, teams: Sequence[str]) -> bool:
        """Return whether someone who is in these teams may use the pool."""
        return UNKNOWN_TEAM not in self.teams and (not self.teams or any(each in self.teams for each in teams))

    def require_open_to(self, team: str | None) -> None:
        """Refuse a team that may not use the pool."""
        if (open_to := self.checked_teams()) and team not in open_to:
            raise NotAllowed(f"Pool {self.name} is open only to these teams: {listed(open_to)}. Ask an admin.")

    def settings(self) -> dict[str, str]:
        """Return each key that is not at its default, as it would be typed."""
        prices = {"gpu": self.prices.gpu, "cpu": self.prices.cpu, "memory": self.prices.memory}
        prices["volume"] = self.prices.volume
        typed = {
            "order": str(self.order),
            "backfill": str(self.backfill),
            "depth": str(self.depth),
            "reclaim": str(self.reclaim),
            "reclaim_jobs": "yes" if self.reclaim_jobs else "no",
            "teams": ",".join(self.teams),
            "aliases": ",".join(self.aliases),
            "budget": None if self.budget is None else write_credits(self.budget),
            **{f"price.{unit}": write_credits(price) for unit, price in prices.items() if price},
            **{f"price.gpu.{model}": write_credits(price) for model, price in sorted(self.prices.models.items())},
            "image": self.image,
            "setup": self.setup,
            **dict(sorted(self.options.items())),
        }
        return {key: text for key, text in typed.items() if text and text != _DEFAULTS.get(key)}

    def settings_with_defaults(self) -> dict[str, str]:
        """Return `settings`, and also those keys that every pool has and that are at their defaults, but for prices."""
        return {key: default_setting(key) for key in KEY_NAMES if not key.startswith("price.")} | self.settings()

    def settings_towards(self, other: "Pool") -> dict[str, str]:
        """Return the settings to apply, in order, to make this pool like the other."""
        now, wanted = self.settings(), other.settings()
        undone = {key: default_setting(key) for key in now if key not in wanted}
        return undone | {key: text for key, text in wanted.items() if now.get(key) != text}

    def keeping_restrictions(self, old: "Pool", given: Collection[str]) -> "Pool":
        """Return it with the teams and budget that it had, unless they are among the keys that were given."""
        return replace(self, **{key: getattr(old, key) for key in ("teams", "budget") if key not in given})

    def with_setting(self, key: str, text: str) -> "Pool":
        try:
            return self._with(key, text.strip())
        except BadInput as error:
            raise BadInput(f"{key[:60]}: {error}") from None

    def _with(self, key: str, text: str) -> "Pool":
        lifted = text.lower() == "none"
        if key in ("order", "backfill", "reclaim"):
            return replace(self, **{key: _choose(type(getattr(self, key)), text)})
        if key == "depth":
            return replace(self, depth=parse_count(text, 1, 10_000))
        if key == "reclaim_jobs":
            return replace(self, reclaim_jobs=is_yes(text))
        if key == "teams":
            return replace(self, teams=() if lifted else tuple(dict.fromkeys(text.replace(",", " ").split())))
        if key == "aliases":
            return replace(self, aliases=parse_aliases(text))
        if key == "budget":
            return replace(self, budget=None if lifted else parse_credits(text))
        if key in ("price.gpu", "price.cpu", "price.memory", "price.volume"):
            price = {key.removeprefix("price."): 0 if lifted else parse_price(text)}
            return replace(self, prices=replace(self.prices, **price))  # type: ignore[arg-type]
        if key.startswith("price.gpu."):
            return self._with_model_price(key.removeprefix("price.gpu."), None if lifted else text)
        return self._with_engine_setting(key, None if lifted else text)

    def _with_model_price(self, model: str, text: str | None) -> "Pool":
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}", model):
            raise BadInput("it must end in a model or a MIG profile, as in price.gpu.A100.")
        models = {name: price for name, price in self.prices.models.items() if name.lower() != model.lower()}
        if text is not None:
            models[model] = parse_price(text)
        return replace(self, prices=replace(self.prices, models=models))

    def _with_engine_setting(self, key: str, text: str | None) -> "Pool":
        if self.engine == DEFAULT_POOL:
            raise BadInput(f"pool {self.name} has no such key. Its keys are {KEYS}.")
        if text and (len(text) > MAX_SETTING or "\0" in text):
            raise BadInput("it must be text of at most 64K.")
        if key in ("image", "setup"):
            return replace(self, **{key: text})  # type: ignore[arg-type]
        options = {**self.options, key: text}
        return replace(self, options={name: value for name, value in options.items() if value is not None})


_DEFAULTS = {
    **{key: str(getattr(Pool(""), key)) for key in ("order", "backfill", "depth", "reclaim")},
    "reclaim_jobs": "no",
}


def default_setting(key: str) -> str:
    """Return the text that sets a pool's key back to its default."""
    return _DEFAULTS.get(key, "none")


class Aliased(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Aliased)


def parse_aliases(text: str) -> tuple[str, ...]:
    names = () if text.strip().lower() == "none" else tuple(dict.fromkeys(text.replace(",", " ").split()))
    if len(names) > MAX_ALIASES or not all(len(name) <= 64 and name.isprintable() for name in names):
        raise BadInput(f"{quoted(text)} is not a list of up to {MAX_ALIASES} names, of up to 64 characters each.")
    return names


def known_as(name: str, among: Sequence[T]) -> T | None:
    """Return the pool or team with this name, or else the one with this alias."""
    named = (each for each in among if each.name == name)
    return next(named, None) or next((each for each in among if name in each.aliases), None)


def is_yes(text: str) -> bool:
    if text.lower() not in ("yes", "true", "on", "no", "false", "off"):
        raise BadInput(f"{quoted(text)} is neither yes nor no.")
    return text.lower() in ("yes", "true", "on")


def _choose(choices: type[Choice], text: str) -> Choice:
    if text.lower() not in list(choices):
        raise BadInput(f"{quoted(text)} is not one of {', '.join(choices)}.")
    return choices(text.lower())


HUB = "hub"  # in a manifest, the default pool
ANY_KEY = "*"  # a label with this key meets a selector on any key, as one of Slurm's features does

Labels = tuple[tuple[str, str], ...]


class Effect(StrEnum):
    NO_SCHEDULE = "NoSchedule"
    PREFER_NO_SCHEDULE = "PreferNoSchedule"
    NO_EXECUTE = "NoExecute"


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: Effect

    @classmethod
    def parse(cls, text: str) -> "Taint":
        pair, _, effect = text.strip().rpartition(":")
        key, _, value = pair.partition("=")
        if not key or effect not in list(Effect):
            raise BadInput(f"{quoted(text)} is not a taint. Write it like dedicated=vision:NoSchedule.")
        return cls(key, value, Effect(effect))

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


@dataclass(frozen=True, slots=True)
class Toleration:
    key: str = ""  # empty for every key
    value: str | None = None  # None for every value, which is the operator Exists
    effect: Effect | None = None  # None for every effect
    seconds: int | None = None  # how long running work may stay after a NoExecute taint

    def tolerates(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.value in (None, taint.value) and self.effect in (None, taint.effect)


def accelerator_tolerations(resource: str) -> tuple[Toleration, ...]:
    """Return tolerations of the taints that only keep work without this accelerator off its nodes.

    GKE and EKS name such a taint for the resource, and AKS's guide has sku=gpu.
    """
    return Toleration(resource, None, Effect.NO_SCHEDULE), Toleration("sku", "gpu", Effect.NO_SCHEDULE)


@dataclass(frozen=True, slots=True)
class NodeChoice:
    """A node selector and tolerations. With neither, it allows any node that has no taint."""

    selector: Labels = ()
    tolerations: tuple[Toleration, ...] = ()

    def objection(self, labels: Labels, taints: tuple[Taint, ...]) -> str | None:
        """Return why a node with these labels and taints is not allowed, or None if it is."""
        for key, value in self.selector:
            if (key, value) not in labels and (ANY_KEY, value) not in labels:
                return f"lacks the label {key}={value}"
        for taint in taints:
            binding = taint.effect is not Effect.PREFER_NO_SCHEDULE
            if binding and not any(each.tolerates(taint) for each in self.tolerations):
                return f"has the taint {taint}"
        return None


class Purpose(StrEnum):
    RUNNABLE = "runnable"
    QUERY = "query"
    GPU = "gpu"


@dataclass(frozen=True, slots=True)
class Compute:
    name: str
    purpose: Purpose
    pool: str = HUB
    nodes: NodeChoice = NodeChoice()
    resource: str | None = None  # what `--gpus` counts, where that is not NVIDIA's GPUs; as in google.com/tpu


RUNNABLE_DEFAULT, QUERY_DEFAULT = "runnable-default", "query-default"
DEFAULT_COMPUTES = (Compute(RUNNABLE_DEFAULT, Purpose.RUNNABLE), Compute(QUERY_DEFAULT, Purpose.QUERY))
