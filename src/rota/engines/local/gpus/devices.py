"""Finds the device files that open NVIDIA's cards and their MIG instances."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CARD_MAJOR = 195
_MIG_CONTROLS = ("nvidia-cap1", "nvidia-cap2")  # for configuring and monitoring; they open no instance


class Device(NamedTuple):
    major: int
    minor: int


def card_device(minor: int) -> Device:
    return Device(_CARD_MAJOR, minor)


def capabilities(card_minor: int | None) -> dict[str, Device]:
    """Return the devices of every MIG instance that a card could have, by names like gi2 and gi2/ci0."""
    try:
        major = re.search(r"^ *(\d+) nvidia-caps$", Path("/proc/devices").read_text(), re.MULTILINE)
        table = Path("/proc/driver/nvidia-caps/mig-minors").read_text()
    except FileNotFoundError:
        return {}
    minors = re.findall(rf"^gpu{card_minor}/(\S+)/access (\d+)$", table, re.MULTILINE)
    return {name: Device(int(major[1]), int(minor)) for name, minor in minors} if major else {}


def gpu_files(dev: Path = Path("/dev")) -> dict[str, Device]:
    """Return every file that opens a card or an instance, including those that the driver no longer lists."""
    found = {}
    cards = [f"{dev}/{name}" for name in _names(dev) if name.startswith("nvidia") and name[6:7].isdigit()]
    caps = f"{dev}/nvidia-caps"
    for path in (*cards, *(f"{caps}/{name}" for name in _names(caps) if name not in _MIG_CONTROLS)):
        with suppress(OSError):
            if stat.S_ISCHR((info := os.stat(path)).st_mode):
                found[path] = Device(os.major(info.st_rdev), os.minor(info.st_rdev))
    return found


def _names(folder: Path | str) -> list[str]:
    """List a folder, or nothing if it cannot be read. Every start does this, and a glob takes several times as long."""
    try:
        return os.listdir(folder)
    except OSError:
        return []
