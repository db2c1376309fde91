"""Denies character devices to a version 2 cgroup, which takes an eBPF program and nothing simpler."""

from __future__ import annotations

from typing import Iterator, Sequence

from rota.supervisor import bpf
from rota.supervisor.bpf import AND, CONTEXT, EXIT, LOAD_WORD, RESULT, SET, SKIP_UNLESS, instruction

_CHARACTER_DEVICE = 2
_TYPE, _MAJOR, _MINOR = 2, 3, 4  # registers


def deny(cgroup: str, devices: Sequence[Sequence[int]], name: str = "") -> None:
    """With a `name`, of up to 15 letters, digits and underscores, it can be found again and taken back."""
    bpf.attach(cgroup, bpf.DEVICES, _program(devices), name)


def is_denying(cgroup: str, name: str) -> bool:
    return bpf.is_attached(cgroup, bpf.DEVICES, name)


def allow(cgroup: str, name: str) -> None:
    bpf.detach(cgroup, bpf.DEVICES, name)


def _program(devices: Sequence[Sequence[int]]) -> Iterator[bytes]:
    """The kernel passes three words: the access and device type, the major, and the minor."""
    yield instruction(LOAD_WORD, _TYPE, source=CONTEXT, offset=0)
    yield instruction(AND, _TYPE, value=0xFFFF)
    yield instruction(LOAD_WORD, _MAJOR, source=CONTEXT, offset=4)
    yield instruction(LOAD_WORD, _MINOR, source=CONTEXT, offset=8)
    for major, minor in devices:
        yield instruction(SKIP_UNLESS, _TYPE, offset=4, value=_CHARACTER_DEVICE)
        yield instruction(SKIP_UNLESS, _MAJOR, offset=3, value=major)
        yield instruction(SKIP_UNLESS, _MINOR, offset=2, value=minor)
        yield instruction(SET, RESULT, value=0)
        yield instruction(EXIT)
    yield instruction(SET, RESULT, value=1)
    yield instruction(EXIT)
