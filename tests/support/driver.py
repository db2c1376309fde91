"""A stand-in for NVIDIA's driver, whose cards a test can change under a running server. Sizes are in MiB."""

import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import pytest

DETECTED_GPUS = """
[server]
grace = "1s"

[local]
cpus = 8
memory = "32G"
"""
UNKNOWN = -1
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN_ERROR, CRASH = 4, 9, 15, 18, 999, -1


@dataclass
class Instance:
    profile: str
    gi: int
    ci: int
    total: int
    used: int = 0
    processes: dict = field(default_factory=dict)  # memory by pid
    uuid: str = field(default_factory=lambda: f"MIG-{uuid4()}")


@dataclass
class Card:
    name: str
    minor: int
    total: int
    reserved: int = 0
    used: int = 0
    utilization: int = 0
    bus: int | None = None  # None keeps the cards in PCI order
    error: int = 0
    slices: int = 0  # other than 0 in MIG mode
    instances: list = field(default_factory=list)  # None leaves a gap, as a destroyed instance does
    processes: dict = field(default_factory=dict)
    drawing: tuple = ()  # the pids among those that use graphics too
    persistent: bool = True
    nvlink: int = 0  # cards with the same number here, other than 0, share the link
    pcie_switch: int = 0
    socket: int = 0
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")


def rtx4090s(count=8):
    """Return RTX 4090s whose device files are out of order, as on a real machine with eight of them."""
    return [Card("NVIDIA GeForce RTX 4090", minor, 24564, 346) for minor in (2, 3, 1, 0, 6, 7, 5, 4)[:count]]


def h100_mig(minor=0):
    parts = [("3g.40gb", 2, 0, 40448), ("2g.20gb", 3, 0, 20096), ("1g.10gb", 9, 0, 9984), ("1g.10gb", 10, 0, 9984)]
    return Card("NVIDIA H100 80GB HBM3", minor, 81559, slices=7, instances=[Instance(*part) for part in parts])


def h200_mig(minor=0):
    """Return an H200 in MIG mode, whose 3g instance is split into two compute instances."""
    parts = [("1c.3g.71gb", 2, 0, 71424), ("2c.3g.71gb", 2, 1, 71424), ("2g.35gb", 3, 0, 33280)]
    return Card("NVIDIA H200", minor, 143771, slices=7, instances=[Instance(*part) for part in parts])


def a30_mig(minor=0):
    instances = [Instance("2g.12gb", 1, 0, 11968), None, Instance("1g.6gb+me", 6, 0, 5952)]
    return Card("NVIDIA A30", minor, 24576, slices=4, instances=instances)


class Driver:
    def __init__(self, lab, cards):
        """Give these cards to the lab's server in place of simulated ones. The server must not have started."""
        if not shutil.which("gcc"):
            pytest.skip("needs gcc on PATH")
        self.cards, self.version, self.error = cards, 590, 0
        folder = lab.folder.parent / "driver"
        folder.mkdir()
        self._state = folder / "state"
        self.folder, self._calls = folder, self._state.with_suffix(".calls")
        self._calls.touch()
        self._calls.chmod(0o666)
        self.install_library()
        self._write()
        lab.configure(DETECTED_GPUS).env["LD_LIBRARY_PATH"] = str(folder)

    def install_library(self, version=0):
        """Replace the library, as a package does. One with a version works only with a driver of that version."""
        source, draft = Path(__file__).with_name("nvml_stub.c"), self.folder / "draft"
        settings = f'-DSTATE="{self._state}"', f"-DLIBRARY_VERSION={version}"
        subprocess.run(["gcc", "-shared", "-fPIC", *settings, source, "-o", draft], check=True)
        draft.replace(self.folder / "libnvidia-ml.so.1")

    @property
    def callers(self):
        """The pid behind each time that the library has been opened."""
        return list(map(int, self._calls.read_text().split()))

    @contextmanager
    def blocked(self):
        """Keep whoever opens the library waiting until the block ends."""
        (marker := self._state.with_suffix(".blocked")).touch()
        try:
            yield
        finally:
            marker.unlink()

    @contextmanager
    def changing(self):
        """Let the block change the cards, and then show the changes to the server."""
        yield
        self._write()

    def _write(self):
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(" ".join(map(str, line)) + "\n" for line in self._lines()))
        draft.replace(self._state)

    def _lines(self):
        yield "driver", self.version, self.error
        for index, card in enumerate(self.cards):
            facts = card.error, card.minor, card.bus or index, card.utilization, card.slices
            yield "card", card.uuid, *facts, card.total << 20, card.reserved << 20, card.used << 20, card.name
            yield "links", card.nvlink, card.pcie_switch, card.socket
            yield "persistent", int(card.persistent)
            yield from _processes(card, card.drawing)
            for place, part in enumerate(card.instances):
                if part:
                    name = f"{card.name} MIG {part.profile}"
                    yield "instance", part.uuid, place, part.gi, part.ci, part.total << 20, part.used << 20, name
                    yield from _processes(part)


def _processes(device, drawing=()):
    for pid, memory in device.processes.items():
        yield "process", pid, UNKNOWN if memory == UNKNOWN else memory << 20, int(pid in drawing)
