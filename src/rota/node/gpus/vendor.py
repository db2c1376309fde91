"""The interface to a maker of GPUs. CONTRIBUTING.md says how to add one."""

from __future__ import annotations

from typing import ContextManager, Mapping, Protocol, Sequence

from rota.node.gpus.model import Device, Discovery, Link, Reading
from rota.node.gpus.nvidia.vendor import Nvidia


class Driver(Protocol):
    """An open driver. Any call may hang, or raise DriverError."""

    def discover(self) -> Discovery:
        """Find the cards and their instances. Call it first, since the other calls take the UUIDs that it gives."""

    def reading(self, uuid: str) -> Reading:
        """Return how busy a whole card or an instance is."""

    def link(self, card: str, other: str) -> Link:
        """Return how two cards are connected."""


class Vendor(Protocol):
    """Only `driver` loads a library. The other calls look at files, and are quick enough for each job's start."""

    name: str
    tool: str  # the command that shows an admin the cards
    persistence_command: str  # keeps idle cards started, when root runs it
    visible_variable: str  # lists a job's GPUs, with commas between them
    shared_devices: Sequence[str]  # patterns for the files in /dev that every job needs, whichever its GPUs
    card_devices: Sequence[Device]  # those of every card that a machine could have

    def driver(self) -> ContextManager[Driver | None]:
        """Open the driver, or give None on a machine with none of this vendor's cards.

        A process keeps the library that it first loaded, even after an upgrade, so a long-lived one asks probe.py.
        """

    def device_files(self, dev: str = "/dev") -> dict[str, Device]:
        """Return every file that opens a card or an instance, including those that the driver no longer lists."""

    def make_device_files(self) -> None:
        """Make the files that a program would have made at first use, which it cannot do from a sandbox."""

    def is_device_file(self, path: str) -> bool:
        """Return whether a process that has this file open is using a GPU."""

    def is_installed(self) -> bool:
        """Return whether there is any device file for a process to have open."""

    def require_usable(self, environment: Mapping[str, str]) -> None:
        """Raise DriverError if a program with this environment could use no GPU here.

        Raise PermissionError if it is only this user who cannot.
        """

    def variables(self, names: Sequence[str], uuids: Sequence[str]) -> dict[str, str]:
        """Return the variables that show a job its GPUs.

        `names` are numbers or UUIDs, for its own libraries. `uuids` are the real GPUs, for containers that it starts.
        """


VENDOR: Vendor = Nvidia()
