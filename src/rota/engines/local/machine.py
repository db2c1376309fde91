"""This machine as a node: its CPUs, memory and GPUs, and who is using those."""

import asyncio
import os
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from rota.engines.local.gpus.nvml import Discovery, DriverError, Gpu, discover
from rota.engines.local.settings import Settings
from rota.model.checks import Check, Health
from rota.model.gpus import Slot
from rota.model.nodes import GpuProcess, Inventory, Node, Reading, describe_slots
from rota.model.units import CORE, MIB
from rota.model.words import format_size

_STALE = 10  # seconds, after which a simulated reading is ignored

_DRIVER_TIMEOUT = 20
_CARD_HINT = "See `nvidia-smi` and the kernel's log."
_IN_USE_HINT = "If a process belongs there, name it in ignore_processes or raise outside_memory in config.toml."


class Machine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.name = socket.gethostname().partition(".")[0]
        self.cores = sorted(os.sched_getaffinity(0))
        self.gpus: dict[str, Gpu] = {gpu.slot.uuid: gpu for gpu in self._simulated()}
        self.cost = 0.0  # CPU seconds that the latest refresh of the GPUs took
        self._discovery = Discovery()
        self._error: str | None = None
        self._pending: Future[Discovery] | None = None
        self._deadline = 0.0

    @property
    def cuda_order(self) -> bool:
        return self._discovery.cuda_order

    def _simulated(self) -> Iterator[Gpu]:
        for index, kinds in enumerate(self._settings.simulated_cards or ()):
            for number, kind in enumerate(kinds):
                name = uuid.uuid5(uuid.NAMESPACE_OID, f"{index}/{number}/{kind}")
                yield Gpu(Slot(f"{'MIG' if kind.profile else 'GPU'}-{name}", kind, index, simulated=True))

    async def refresh(self) -> None:
        """Find the GPUs again. Slots that stop answering stay listed, with the reason."""
        if self._settings.simulated_cards is not None:
            if folder := self._settings.simulated_readings:
                self.gpus = {key: replace(gpu, reading=read_simulated(folder, key)) for key, gpu in self.gpus.items()}
            return
        try:
            found = self._discovery = await self._ask_driver()
        except DriverError as error:
            self._error = str(error)
            self.gpus = {key: _with_error(gpu, "the driver is failing") for key, gpu in self.gpus.items()}
            return
        self._error = None
        lost = {
            key: _with_error(gpu, f"it does not answer ({found.failed.get(gpu.slot.index, 'no longer listed')})")
            for key, gpu in self.gpus.items()
            if gpu.card not in found.cards
        }
        gpus = lost | {gpu.slot.uuid: gpu for gpu in found.gpus}
        self.gpus = dict(sorted(gpus.items(), key=lambda item: item[1].slot.index))

    async def _ask_driver(self) -> Discovery:
        # A failing driver can block for ever, so it gets one thread, which nothing waits for at exit.
        if self._pending is None or self._pending.done():
            self._pending, self._deadline = Future(), time.monotonic() + _DRIVER_TIMEOUT
            self._pending.set_running_or_notify_cancel()  # so that a caller who gives up cancels nothing
            threading.Thread(target=self._discover, args=[self._pending], daemon=True).start()
        if (left := self._deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(self._pending), left)
        raise DriverError(f"it has not answered for {_DRIVER_TIMEOUT} seconds")

    def _discover(self, answer: Future[Discovery]) -> None:
        try:
            found = discover()
        except Exception as error:
            answer.set_exception(DriverError(str(error)))
        else:
            self.cost = time.thread_time()
            answer.set_result(found)

    def inventory(self, holders: Mapping[str, Collection[int]], supervisors: Mapping[int, int]) -> Inventory:
        """Return this machine as an inventory.

        `holders` has the runs that held each slot during the latest `refresh`, and `supervisors` has the run of each
        supervisor's pid.
        """
        slots, readings = [], {}
        for key, gpu in self.gpus.items():
            processes = tuple(_identify(process, supervisors) for process in gpu.reading.processes)
            intruder = next((each for each in processes if self._intrudes(each, holders.get(key, ()))), None)
            slots.append(replace(gpu.slot, trouble=_in_use(intruder)) if intruder else gpu.slot)
            readings[key] = replace(gpu.reading, processes=processes)
        node = Node(
            self.name,
            self._settings.millicpus or len(self.cores) * CORE,
            self._settings.memory or psutil.virtual_memory().total // MIB * MIB,
            tuple(slots),
            gpu_error=self._error,
            notes=tuple(self._notes()),
            labels=self._settings.labels,
            taints=self._settings.taints,
        )
        return Inventory((node,), readings)

    def _intrudes(self, process: GpuProcess, holders: Collection[int]) -> bool:
        """Return whether a process on a GPU belongs to none of its holders, and so closes it to new runs."""
        if process.name in self._settings.ignore_processes:
            return False
        if process.memory is not None and process.memory < self._settings.outside_memory:
            return False
        # One that cannot be seen has just ended or is in another pid namespace: the holder's, if there is one.
        return process.run_id not in holders if process.name else not holders

    def _notes(self) -> Iterator[str]:
        listed = {gpu.slot.index for gpu in self.gpus.values()}
        for index, error in self._discovery.failed.items():
            if index not in listed:
                yield f"GPU {index} is skipped: it does not answer ({error})."
        for index in self._discovery.empty:
            yield f"GPU {index} is in MIG mode with no instances, so it gives no slot."

    def checks(self, node: Node) -> Iterator[Check]:
        if node.gpu_error:
            hint = "Check `nvidia-smi`. After a driver update, reboot. To go without GPUs, set simulated_gpus = []."
            yield Check("GPUs", Health.ERROR, f"The driver is failing: {node.gpu_error}.", hint)
            return
        if self._settings.simulated_cards:
            source = "simulated in config.toml"
        else:
            source = f"driver {self._discovery.driver}" if self._discovery.driver else "no NVIDIA driver in use"
        yield Check("GPUs", Health.OK, f"{describe_slots(node.slots) or 'None'} ({source}).")
        for note in node.notes:
            yield Check("GPUs", Health.WARNING, note, _CARD_HINT)
        for slot in node.slots:
            if slot.trouble:
                hint = _CARD_HINT if self.gpus[slot.uuid].slot.trouble else _IN_USE_HINT
                yield Check("GPUs", Health.WARNING, f"GPU {slot.index} is skipped: {slot.trouble}.", hint)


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


def _in_use(process: GpuProcess) -> str:
    facts = ", ".join(
        filter(None, [process.name, process.user, format_size(process.memory) if process.memory else None])
    )
    whose = f"of run {process.run_id}, which does not hold it" if process.run_id else "from outside Rota"
    return f"it is in use by process {process.pid}{f' ({facts})' if facts else ''} {whose}"
