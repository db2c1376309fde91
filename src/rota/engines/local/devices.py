"""NVIDIA's device files."""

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
    """The devices of every MIG instance that a card could have, by names like gi2 and gi2/ci0."""
    try:
        major = re.search(r"^ *(\d+) nvidia-caps$", Path("/proc/devices").read_text(), re.MULTILINE)
        table = Path("/proc/driver/nvidia-caps/mig-minors").read_text()
    except FileNotFoundError:
        return {}
    minors = re.findall(rf"^gpu{card_minor}/(\S+)/access (\d+)$", table, re.MULTILINE)
    return {name: Device(int(major[1]), int(minor)) for name, minor in minors} if major else {}


def gpu_files(dev: Path = Path("/dev")) -> dict[str, Device]:
    """Every file that opens a card or an instance, including those that the driver no longer lists."""
    found = {}
    for path in (*dev.glob("nvidia[0-9]*"), *dev.glob("nvidia-caps/*")):
        with suppress(OSError):
            if path.name not in _MIG_CONTROLS and stat.S_ISCHR((info := path.stat()).st_mode):
                found[str(path)] = Device(os.major(info.st_rdev), os.minor(info.st_rdev))
    return found
