"""Finds the device files that open NVIDIA's cards and their MIG instances."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress

from rota.node.gpus.model import Device

CONTROL = "/dev/nvidiactl"  # every program opens it, beside its cards

_CARD_MAJOR = 195
_MIG_CONTROLS = ("nvidia-cap1", "nvidia-cap2")  # for configuring and monitoring; they open no instance
_PCI = "/sys/bus/pci/devices"
_PCI_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_MAKE_WITHIN = 60  # seconds


def of_card(minor: int) -> Device:
    return Device(_CARD_MAJOR, minor)


def capabilities(card_minor: int | None) -> dict[str, Device]:
    """Return the devices of every MIG instance that a card could have, by names like gi2 and gi2/ci0."""
    major = re.search(r"^ *(\d+) nvidia-caps$", text_of("/proc/devices"), re.MULTILINE)
    table = text_of("/proc/driver/nvidia-caps/mig-minors")
    minors = re.findall(rf"^gpu{card_minor}/(\S+)/access (\d+)$", table, re.MULTILINE)
    return {name: Device(int(major[1]), int(minor)) for name, minor in minors} if major else {}


def card_files(dev: str = "/dev") -> list[str]:
    return [f"{dev}/{name}" for name in names_in(dev) if name.startswith("nvidia") and name[6:7].isdigit()]


def files(dev: str) -> dict[str, Device]:
    found = {}
    caps = f"{dev}/nvidia-caps"
    for path in (*card_files(dev), *(f"{caps}/{name}" for name in names_in(caps) if name not in _MIG_CONTROLS)):
        with suppress(OSError):
            if stat.S_ISCHR((info := os.stat(path)).st_mode):
                found[path] = Device(os.major(info.st_rdev), os.minor(info.st_rdev))
    return found


def make(*command: str) -> None:
    """Run one of NVIDIA's programs, if it is installed, for the device files that it makes."""
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False, timeout=_MAKE_WITHIN)


def has_hardware() -> bool:
    """Return whether the machine has an NVIDIA card, with or without a driver."""
    return os.path.exists("/proc/driver/nvidia") or any(
        text_of(f"{_PCI}/{name}/vendor").startswith(_PCI_VENDOR)
        and text_of(f"{_PCI}/{name}/class").startswith(_DISPLAY_CLASS)
        for name in names_in(_PCI)
    )


def text_of(path: str) -> str:
    """Read a file, or nothing if it cannot be read."""
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def names_in(folder: str) -> list[str]:
    """List a folder, or nothing if it cannot be read. Every start does this, and a glob takes several times as long."""
    try:
        return os.listdir(folder)
    except OSError:
        return []
