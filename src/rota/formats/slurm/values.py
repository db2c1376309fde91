"""The values that only Slurm's options have."""

import re
from signal import Signals

from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest
from rota.model.requests import EarlySignal
from rota.model.units import parse_count

MAX_COUNT = 100_000


def count(text: str) -> int:
    return parse_count(text, 1, MAX_COUNT)


def node_range(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    fewest = count(least)
    return fewest, parse_count(most, fewest, MAX_COUNT) if dash else fewest


def gres(text: str) -> GpuRequest:
    """`gpu`, `gpu:2` or `gpu:a100:2`."""
    if text.strip().lower() == "none":
        return GpuRequest()
    name, _, gpus = text.strip().removeprefix("gres:").removeprefix("gres/").partition(":")
    if name.lower() != "gpu" or "," in text:
        raise BadInput(f"{quoted(text)} is not one kind of GPU, the only generic resource here. Write it like gpu:2.")
    return GpuRequest.parse(gpus or "1")


def early_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?([A-Z0-9]{1,9})(?:@([0-9]{1,5}))?", text.strip().upper())
    numbers = {name: each.value for each in Signals for name in (each.name.removeprefix("SIG"), str(each.value))}
    if not match or match[2] not in numbers:
        raise BadInput(f"{quoted(text)} is not a signal and a number of seconds. Write it like USR1@90 or B:TERM@300.")
    return EarlySignal(numbers[match[2]], int(match[3] or 60), "B" in (match[1] or ""))


def open_mode(text: str) -> bool:
    """Whether to append."""
    if text[:1].lower() not in ("a", "t"):
        raise BadInput(f"{quoted(text)} is neither append nor truncate.")
    return text[0].lower() == "a"


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise BadInput(f"{quoted(text)} is neither yes nor no.")
    return text.lower() == "yes"
