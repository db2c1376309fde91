"""NVIDIA's device files."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CARD_MAJOR = 195


class Device(NamedTuple):
    major: int
    minor: int


def card_device(minor: int) -> Device:
    return Device(_CARD_MAJOR, minor)


def mig_devices(root: Path, card_minor: int | None, gpu_instance: int, compute_instance: int) -> set[Device]:
    """The two capability devices that open a MIG instance. Their major is chosen at boot."""
    instance = f"gpu{card_minor}/gi{gpu_instance}"
    try:
        major = re.search(r"^ *(\d+) nvidia-caps$", (root / "proc/devices").read_text(), re.MULTILINE)
        table = (root / "proc/driver/nvidia-caps/mig-minors").read_text()
    except FileNotFoundError:
        return set()
    minors = re.findall(rf"^{instance}(?:/ci{compute_instance})?/access (\d+)$", table, re.MULTILINE)
    return {Device(int(major[1]), int(minor)) for minor in minors} if major else set()


def gpu_files() -> dict[str, Device]:
    """Every file that opens a card or an instance, including those that the driver no longer lists."""
    found = {}
    for path in (*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev/nvidia-caps").glob("*")):
        with suppress(OSError):
            if stat.S_ISCHR((info := path.stat()).st_mode):
                found[str(path)] = Device(os.major(info.st_rdev), os.minor(info.st_rdev))
    return found
