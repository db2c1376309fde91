"""The settings of a cloud pool."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Network
from typing import TypeVar

from rota.engines.cloud.providers import PROVIDERS, Provider
from rota.model.errors import BadInput, quoted
from rota.model.pools import Pool
from rota.model.units import GIB, parse_count, parse_sized, parse_span

T = TypeVar("T")

_KEYS = ("provider", "machines", "regions", "types", "disk", "machine-image", "ssh-from", "backstop", "python")
_OWN_ADDRESS = "https://checkip.amazonaws.com"  # answers with its caller's address
_WIDEST_NETWORK = 8


@dataclass(frozen=True, slots=True)
class Settings:
    provider: Provider
    machines: int
    regions: tuple[str, ...]
    types: tuple[str, ...]  # patterns
    disk: int  # GiB
    machine_image: str | None
    ssh_from: tuple[str, ...]  # networks, or the one URL that tells this server's address
    backstop: int  # seconds for which a machine's watchdog waits for the server
    python: str | None  # one that has SkyPilot, in place of Rota's own

    def allows(self, machine_type: str) -> bool:
        return any(fnmatchcase(machine_type.lower(), pattern.lower()) for pattern in self.types)


def read_settings(pool: Pool) -> Settings:
    def read(key: str, parse: Callable[[str], T], default: str = "") -> T:
        try:
            return parse(pool.options.get(key, default))
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None

    if unknown := next((key for key in pool.options if key not in _KEYS), None):
        raise BadInput(f"{unknown[:60]}: no such key. A cloud pool's are budget, {', '.join(_KEYS)}, setup and teams.")
    provider = read("provider", _provider)
    if pool.budget is None:
        raise BadInput("A cloud pool spends real money, so it must have a budget for each month, as in budget=500.")
    if pool.prices or pool.prices.volume:
        raise BadInput("A cloud pool charges what its provider does, so it takes no price of its own.")
    if "ssh-from" in pool.options and not provider.virtual:
        raise BadInput(f"ssh-from: {provider.title} has no firewall. Its machines let in only Rota's key.")
    return Settings(
        provider,
        read("machines", lambda text: parse_count(text, 1, 1000), "4"),
        read("regions", lambda text: _regions(text, provider.region), provider.region),
        read("types", lambda text: _words(text, r"[\w.*?-]{1,80}", "g5.*,p4d.24xlarge"), "*"),
        read("disk", _disk, "256G"),
        read("machine-image", lambda text: _matching(text, r"[\w.:/@-]{0,500}", "ami-0abc1234") or None),
        read("ssh-from", _sources, _OWN_ADDRESS),
        read("backstop", _backstop, "1h"),
        read("python", lambda text: _matching(text, r"(/[^\x00-\x1f]{1,1000})?", "/opt/sky/bin/python") or None),
    )


def _provider(text: str) -> Provider:
    if text.lower() not in PROVIDERS:
        raise BadInput(f"{f'{quoted(text)} is not' if text else 'name'} one of {', '.join(PROVIDERS)}.")
    return PROVIDERS[text.lower()]


def _matching(text: str, form: str, example: str) -> str:
    if not re.fullmatch(form, text, re.ASCII):
        raise BadInput(f"{quoted(text)} cannot be used. Write it like {example}.")
    return text


def _words(text: str, form: str, example: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_matching(word, form, example) for word in text.replace(",", " ").split() or [text]))


def _regions(text: str, example: str) -> tuple[str, ...]:
    """Parse a list of regions, and put them in the provider's own letter case."""
    return _words(text.upper() if example.isupper() else text.lower(), r"[A-Za-z][A-Za-z0-9-]{0,39}", example)


def _disk(text: str) -> int:
    if not 30 <= (size := -(-parse_sized(text) // GIB)) <= 4000:
        raise BadInput(f"{quoted(text)} is not between 30G and 4000G.")
    return size


def _backstop(text: str) -> int:
    if not 0 < (seconds := parse_span(text)) <= 86400:
        raise BadInput("it cannot be turned off, or be longer than a day.")
    return seconds


def _sources(text: str) -> tuple[str, ...]:
    if re.fullmatch(r"https?://[!-~]{1,500}", text):
        return (text,)
    return tuple(map(_network, _words(text, r"[0-9./]{7,18}", "203.0.113.7 or 203.0.113.0/24")))


def _network(text: str) -> str:
    try:
        network = IPv4Network(text, strict=False)
    except ValueError:
        raise BadInput(f"{quoted(text)} is not a network. Write it like 203.0.113.7 or 203.0.113.0/24.") from None
    if network.prefixlen < _WIDEST_NETWORK:
        raise BadInput(f"{network} is much or all of the internet. Name the network that this server calls from.")
    return str(network)
