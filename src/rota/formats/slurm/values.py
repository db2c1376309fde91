"""The values that only Slurm's options have."""

import re
from signal import Signals

from rota.dialect.gres import gpus_in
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
    gpus = gpus_in(text)
    try:
        return GpuRequest.parse(gpus)
    except BadInput:
        why = " Variables are not expanded in a directive." if "$" in text else ""
        raise BadInput(f"{quoted(text)} is not a GPU request.{why} Write it like gpu:2 or gpu:a100:2.") from None


def early_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?([A-Z0-9]{1,9})(?:@([0-9]{1,5}))?", text.strip().upper())
    numbers = {name: each.value for each in Signals for name in (each.name.removeprefix("SIG"), str(each.value))}
    if not match or match[2] not in numbers:
        raise BadInput(f"{quoted(text)} is not a signal and a number of seconds. Write it like USR1@90 or B:TERM@300.")
    return EarlySignal(numbers[match[2]], int(match[3] or 60), "B" in (match[1] or ""))


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise BadInput(f"{quoted(text)} is neither yes nor no.")
    return text.lower() == "yes"
