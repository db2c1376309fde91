"""This machine as a node: its CPUs, memory and GPUs, and who is using those."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from rota.engines.local.cores import Cores
from rota.engines.local.gpus.driver import DriverProbe
from rota.engines.local.gpus.slots import Gpu, gpus_on, link_groups
from rota.engines.local.leases import Lease
from rota.engines.local.settings import Settings
from rota.model.checks import Check, Health
from rota.model.errors import BadInput
from rota.model.gpus import Slot
from rota.model.nodes import GpuProcess, Inventory, Node, Reading, Share, describe_slots
from rota.model.units import CORE, GIB, MIB
from rota.model.words import format_size, listed
from rota.node.gpus.model import Discovery
from rota.node.gpus.probe import Answer
from rota.node.gpus.vendor import VENDOR

_STALE = 10  # seconds, after which a simulated reading is ignored, and a real one is renewed before a start
_PATIENCE, _LONG_PATIENCE = 5, 30  # seconds to wait for the driver

# A desktop computes a little, to encode its screen. Most such programs draw too, but these need not.
_SCREEN_SHARERS = ("gnome-remote-de", "sunshine", "nxnode", "rustdesk", "dcvagent", "pcoip-server")
_DESKTOP_MEMORY = GIB

_CARD_HINT = f"See `{VENDOR.tool}` and the kernel's log."
_IN_USE_HINT = "If a process belongs there, name it in ignore_processes or raise outside_memory in config.toml."
_PERSISTENCE_HINT = f"Run `sudo rota server prepare`, or `sudo {VENDOR.persistence_command}`."


class Holder(NamedTuple):
    run: int
    supervisor: int | None  # its pid
    lease: Lease


class Machine:
    def __init__(self, settings: Settings, holders: Callable[[], Sequence[Holder]] = tuple) -> None:
        self._settings, self._holders_now = settings, holders
        self.name = socket.gethostname().partition(".")[0]
        self.cores = Cores(os.sched_getaffinity(0))
        self.gpus: dict[str, Gpu] = {gpu.slot.uuid: gpu for gpu in self._simulated()}
        self._probe = DriverProbe(self._on_answer) if settings.simulated_cards is None else None
        self._discovery, self._groups = Discovery(), link_groups({})
        self._error: str | None = None  # in the driver's latest answer
        self._holders: list[Holder] = []  # at any time between the latest question and its answer
        self._holders_when_asked: Sequence[Holder] = ()
        self._intruders: dict[str, GpuProcess] = {}  # by slot
        self._has_news = False  # since the latest poll

    async def close(self) -> None:
        if self._probe:
            await self._probe.close()

    @property
    def in_pci_order(self) -> bool:
        """Whether a card's index is also its number in a process that can open them all.

        CUDA counts in PCI order, which the driver does not promise, and only the whole cards that it can use.
        """
        cards = self._discovery.cards
        addresses = [card.pci or "" for card in cards]
        return not (self._discovery.failed or any(card.slices for card in cards)) and addresses == sorted(addresses)

    @property
    def has_kernel_module(self) -> bool:
        """Whether its GPUs are real and this kernel drives them, so that a supervisor can check their files."""
        return self._discovery.kernel_module

    def _simulated(self) -> Iterator[Gpu]:
        for index, kinds in enumerate(self._settings.simulated_cards or ()):
            for number, kind in enumerate(kinds):
                name = uuid.uuid5(uuid.NAMESPACE_OID, f"{index}/{number}/{kind}")
                yield Gpu(Slot(f"{'MIG' if kind.profile else 'GPU'}-{name}", kind, index, simulated=True))

    async def refresh(self, thorough: bool = False) -> None:
        """Find the GPUs again. A slow driver is waited for only the first time, or if `thorough`."""
        if not (probe := self._probe):
            if folder := self._settings.simulated_readings:
                self.gpus = {key: replace(gpu, reading=read_simulated(folder, key)) for key, gpu in self.gpus.items()}
        elif thorough or probe.silence:
            await self._ask(probe, _LONG_PATIENCE if thorough or not self.gpus else _PATIENCE)
        elif not (self._discovery.driver or self._error):
            return  # a machine with no GPUs is only polled
        elif not probe.slowness:
            await self._ask(probe, _PATIENCE)
        elif probe.is_due(idle=False):
            await self._ask(probe, 0)

    async def poll(self) -> bool:
        """Find the GPUs again if that is due, and return whether the inventory may have changed since the last poll."""
        if not (probe := self._probe):
            await self.refresh()
            return True
        held = any(holder.lease.slots for holder in self._holders_now())
        # A run may be waiting for a skipped GPU to come back.
        skipped = self._failure or self._intruders or any(gpu.slot.trouble for gpu in self.gpus.values())
        if probe.is_due(idle=not (held or skipped)):
            await self._ask(probe, 1)
        has_news, self._has_news = self._has_news, False
        return has_news or bool(probe.slowness or probe.silence)

    async def why_unusable(self, slots: Sequence[str]) -> str | None:
        """Return why an attempt must not start on these slots, if an idle server's old answer hid a reason.

        A driver that has to start its cards first is not asked, since the job would wait for that twice.
        """
        probe = self._probe
        if not (slots and probe and probe.is_quick and probe.age >= _STALE and probe.is_due(idle=False)):
            return None
        await self._ask(probe, _LONG_PATIENCE)
        (node,) = self.inventory().nodes
        if node.gpu_error:
            return f"the GPU driver is failing: {node.gpu_error}"
        skipped = (slot for slot in node.slots if slot.trouble and slot.uuid in slots)
        return next((f"GPU {slot.index} is skipped: {slot.trouble}" for slot in skipped), None)

    async def _ask(self, probe: DriverProbe, patience: float) -> None:
        self._holders_when_asked = self._holders_when_asked or self._holders_now()
        await probe.ask(patience)

    def _on_answer(self, answer: Answer) -> None:
        """Take in the driver's answer. Slots that stop answering stay listed, with the reason."""
        self._holders, self._holders_when_asked = [*self._holders_when_asked, *self._holders_now()], ()
        self._error, self._has_news, self._intruders = answer.error, True, {}
        if answer.error:
            return
        found = self._discovery = answer.discovery
        if answer.links is not None:
            self._groups = link_groups(answer.links)
        gpus: dict[str, Gpu] = {}
        answering = set()
        for card in found.cards:
            try:
                gpus |= {gpu.slot.uuid: gpu for gpu in gpus_on(card, answer.readings)}
                answering.add(card.uuid)
            except BadInput as error:
                found.failed[card.index] = str(error).rstrip(".")
        lost = {
            key: _with_error(gpu, f"it does not answer ({found.failed.get(gpu.slot.index, 'no longer listed')})")
            for key, gpu in self.gpus.items()
            if gpu.card not in answering
        }
        self.gpus = dict(sorted((lost | gpus).items(), key=lambda item: item[1].slot.index))
        self._identify_processes()

    def _identify_processes(self) -> None:
        """Name the processes on each GPU, and note the first on each that does not belong there."""
        supervisors = {holder.supervisor: holder.run for holder in self._holders if holder.supervisor}
        for key, gpu in self.gpus.items():
            processes = tuple(_identify(process, supervisors) for process in gpu.reading.processes)
            self.gpus[key] = replace(gpu, reading=replace(gpu.reading, processes=processes))
            runs = {holder.run for holder in self._holders if key in holder.lease.slots}
            if intruder := next((each for each in processes if self._intrudes(each, runs)), None):
                self._intruders[key] = intruder

    def _intrudes(self, process: GpuProcess, holders: Collection[int]) -> bool:
        """Return whether a process on a GPU belongs to none of its holders, and so closes it to new runs."""
        if process.name in self._settings.ignore_processes or _is_desktop(process):
            return False
        if process.memory is not None and process.memory < self._settings.outside_memory:
            return False
        # One that cannot be seen has just ended or is in another pid namespace: the holder's, if there is one.
        return process.run_id not in holders if process.name else not holders

    @property
    def _failure(self) -> str | None:
        return (self._probe.silence if self._probe else None) or self._error

    def inventory(self) -> Inventory:
        """Return this machine as an inventory, as of the driver's latest answer."""
        failure, intruders = self._failure, self._intruders
        gpus = [_with_error(gpu, "the driver is failing") if failure else gpu for gpu in self.gpus.values()]
        slots = [gpu.slot for gpu in gpus]
        node = Node(
            self.name,
            self._settings.millicpus or len(self.cores.cpus) * CORE,
            self._settings.memory or psutil.virtual_memory().total // MIB * MIB,
            tuple(replace(it, trouble=_in_use(intruders[it.uuid])) if it.uuid in intruders else it for it in slots),
            gpu_error=failure,
            notes=(*self._card_notes(), *filter(None, [None if failure else self._slowness()])),
            labels=self._settings.labels,
            taints=self._settings.taints,
            groups=self._groups,
        )
        foreign: tuple[Share, ...] = ()
        if excess := self._unified_excess():
            note = f"Programs on its GPU hold {format_size(excess)} more of its memory than their runs asked for."
            node, foreign = replace(node, notes=(*node.notes, note)), (Share(self.name, 0, excess),)
        readings = {gpu.slot.uuid: gpu.reading for gpu in gpus}
        return Inventory((node,), readings, foreign, listing_gpus=bool(self._probe and self._probe.is_starting))

    def _unified_excess(self) -> int:
        """Return how much of the machine's memory its GPUs hold beyond what their runs were given, in whole GiB."""
        excess = 0
        for card in self._discovery.cards:
            if card.unified_memory and (gpu := self.gpus.get(card.uuid)):
                given = (holder.lease.memory for holder in self._holders if card.uuid in holder.lease.slots)
                excess += max((gpu.reading.memory_used or 0) - max(given, default=0), 0)
        return excess // GIB * GIB

    def _card_notes(self) -> Iterator[str]:
        with_slots = {gpu.slot.index for gpu in self.gpus.values()}
        for index, error in self._discovery.failed.items():
            if index not in with_slots:
                yield f"GPU {index} is skipped: it does not answer ({error})."
        for card in self._discovery.cards:
            if card.slices and not card.instances:
                yield f"GPU {card.index} is in MIG mode with no instances, so it gives no slot."

    def _slowness(self) -> str | None:
        if not (self._probe and (seconds := self._probe.slowness)):
            return None
        cause = ", with persistence mode off" if self._not_persistent else ""
        return f"The GPU driver is slow: it takes {seconds:.0f} seconds to answer{cause}, so readings come late."

    @property
    def _not_persistent(self) -> list[str]:
        return [str(card.index) for card in self._discovery.cards if card.persistent is False]

    def checks(self, node: Node) -> Iterator[Check]:
        if node.gpu_error:
            hint = f"Check `{VENDOR.tool}`. After a driver update, reboot. To go without GPUs, set simulated_gpus = []."
            yield Check("GPUs", Health.ERROR, f"The driver is failing: {node.gpu_error}.", hint)
            return
        if self._settings.simulated_cards:
            source = "simulated in config.toml"
        else:
            source = f"driver {self._discovery.driver}" if self._discovery.driver else f"no {VENDOR.name} driver in use"
        yield Check("GPUs", Health.OK, f"{describe_slots(node.slots) or 'None'} ({source}).")
        for note in node.notes:
            yield Check("GPUs", Health.WARNING, note, _CARD_HINT)
        if cards := self._not_persistent:
            detail = f"Persistence mode is off for GPU {listed(cards, 16)}, so an idle card takes seconds to start."
            yield Check("GPUs", Health.WARNING, detail, _PERSISTENCE_HINT)
        for slot in node.slots:
            if slot.trouble:
                hint = _CARD_HINT if self.gpus[slot.uuid].slot.trouble else _IN_USE_HINT
                yield Check("GPUs", Health.WARNING, f"GPU {slot.index} is skipped: {slot.trouble}.", hint)

    def corrected(self, check: Check) -> Check:
        """Return a check of the isolation, less any promise that this machine's GPUs break."""
        if check.name != "Memory" or not any(card.unified_memory for card in self._discovery.cards):
            return check
        detail = (
            f"{check.detail} That leaves out what a job allocates on the GPU, which is the machine's memory too and "
            "has no limit. Rota counts it, and starts no run in memory that is taken."
        )
        return replace(check, detail=detail)


def read_simulated(folder: str, uuid: str) -> Reading:
    """Return a simulated GPU's reading, which is empty unless something keeps writing its file.

    The file has three numbers: percent busy, MiB used, and MiB in all.
    """
    file = Path(folder, uuid)
    with suppress(OSError, ValueError):
        if time.time() - file.stat().st_mtime < _STALE:
            busy, used, total = map(int, file.read_bytes().split())
            return Reading(busy, used * MIB, total * MIB)
    return Reading()


def _with_error(gpu: Gpu, error: str) -> Gpu:
    return replace(gpu, slot=replace(gpu.slot, trouble=error), reading=Reading())


def _identify(process: GpuProcess, supervisors: Mapping[int, int]) -> GpuProcess:
    with suppress(psutil.Error):
        found = psutil.Process(process.pid)
        run_id = next((supervisors[each.pid] for each in found.parents() if each.pid in supervisors), None)
        return replace(process, name=found.name(), user=found.username(), run_id=run_id)
    return process


def _is_desktop(process: GpuProcess) -> bool:
    """Return whether a process is part of a desktop. A simulator that renders draws too, but holds more memory."""
    on_screen = process.draws or (process.name or "").startswith(_SCREEN_SHARERS)
    return on_screen and process.run_id is None and (process.memory or 0) < _DESKTOP_MEMORY


def _in_use(process: GpuProcess) -> str:
    facts = ", ".join(
        filter(None, [process.name, process.user, format_size(process.memory) if process.memory else None])
    )
    whose = f"of run {process.run_id}, which does not hold it" if process.run_id else "from outside Rota"
    return f"it is in use by process {process.pid}{f' ({facts})' if facts else ''} {whose}"
