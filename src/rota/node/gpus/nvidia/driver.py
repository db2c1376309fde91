"""The `Driver` interface for NVIDIA's cards: finds them, and reads them."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager, suppress
from typing import Iterator, NamedTuple

from rota.node.gpus.model import Card, Discovery, DriverError, Instance, Link, Process, Reading
from rota.node.gpus.nvidia import devices, installation, nvml
from rota.node.gpus.nvidia.nvml import Handle, Nvml, NvmlError, optional

_UNIFIED_MODELS = re.compile(r"\b(?:GB10|Thor|Orin)\b")
_SMALLEST_CONTEXT = 64 << 20  # a card with less in use has no program on it


@contextmanager
def opened() -> Iterator[NvidiaDriver | None]:
    try:
        library = Nvml()
    except OSError:
        if devices.has_hardware():
            raise DriverError(f"there is an NVIDIA card, but no {nvml.LIBRARY}") from None
        yield None
        return
    try:
        library.call("InitWithFlags", 0)
    except NvmlError as error:
        if error.code != nvml.LIB_RM_VERSION_MISMATCH:
            raise
        raise DriverError(installation.upgraded(installation.loaded_version(), _library_version(library))) from None
    try:
        yield NvidiaDriver(library)
    finally:
        with suppress(NvmlError):
            library.call("Shutdown")


def _library_version(library: Nvml) -> str | None:
    """Return the version of the driver that the library came with. NVML's own has CUDA's major number before it."""
    with suppress(NvmlError):
        return library.text("SystemGetNVMLVersion").partition(".")[2]
    return None


class _Known(NamedTuple):
    """A card or an instance that has been found."""

    handle: Handle
    card: Card
    instance_ids: tuple[int, int] | None = None  # of its GPU instance, and of its compute instance


class NvidiaDriver:
    def __init__(self, library: Nvml) -> None:
        self._nvml = library
        self._known: dict[str, _Known] = {}

    def discover(self) -> Discovery:
        cards, failed = [], {}
        for index in range(self._nvml.number("DeviceGetCount_v2")):
            try:
                cards.append(self._card(index))
            except NvmlError as error:
                failed[index] = str(error)
        if failed and not cards:
            raise DriverError(f"no card answers ({failed[0]})")
        version = self._nvml.text("SystemGetDriverVersion")
        return Discovery(cards, failed, version, kernel_module=bool(installation.loaded_version()))

    def _card(self, index: int) -> Card:
        ask = self._nvml
        handle = ask.handle("DeviceGetHandleByIndex_v2", index)
        model = re.sub("^NVIDIA ", "", ask.text("DeviceGetName", handle))
        minor = optional(ask.number, "DeviceGetMinorNumber", handle)  # WSL has no device files
        pci = optional(ask.structure, "DeviceGetPciInfo_v3", handle, nvml.PciInfo)
        persistent = optional(ask.number, "DeviceGetPersistenceMode", handle)
        slices = ask.number("DeviceGetMaxMigDeviceCount", handle) if optional(ask.is_in_mig_mode, handle) else 0
        keys = devices.capabilities(minor) if slices else {}
        card = Card(
            ask.text("DeviceGetUUID", handle),
            index,
            model,
            pci=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            devices=[] if minor is None else [devices.of_card(minor)],
            persistent=None if persistent is None else bool(persistent),
            unified_memory=bool(_UNIFIED_MODELS.search(model)) or not (slices or self._memory(handle)),
            slices=slices,
            instance_devices=list(keys.values()),
        )
        self._known[card.uuid] = _Known(handle, card)
        for instance in self._instances(handle, slices):
            gi, ci = (ask.number(f"DeviceGet{kind}InstanceId", instance) for kind in ("Gpu", "Compute"))
            uuid, name = ask.text("DeviceGetUUID", instance), ask.text("DeviceGetName", instance)
            needed = [keys[key] for key in (f"gi{gi}", f"gi{gi}/ci{ci}") if key in keys]
            card.instances.append(Instance(uuid, re.sub(r".*\bMIG +", "", name), needed))
            self._known[uuid] = _Known(instance, card, (gi, ci))
        return card

    def _instances(self, card: Handle, most: int) -> Iterator[Handle]:
        for number in range(most):
            try:
                yield self._nvml.handle("DeviceGetMigDeviceHandleByIndex", card, number)
            except NvmlError as error:
                if error.code != nvml.NOT_FOUND:
                    raise

    def reading(self, uuid: str) -> Reading:
        handle, card, instance_ids = self._known[uuid]
        if instance_ids:
            # The card lists its instances' processes only for root; others must ask each instance.
            on_card = self._processes("Compute", self._known[card.uuid].handle)
            own = [each for each in on_card if (each.gpuInstanceId, each.computeInstanceId) == instance_ids]
            used, total = self._memory(handle) or (None, None)
            return Reading(None, used, total, list(map(_process, own or self._processes("Compute", handle))))
        computing, drawing = self._processes("Compute", handle), self._processes("Graphics", handle)
        if card.unified_memory:
            used, total = _unified_memory([*drawing, *computing])
        else:
            used, total = self._memory(handle) or (None, None)
        rates = optional(self._nvml.structure, "DeviceGetUtilizationRates", handle, nvml.Utilization)
        utilization = rates.gpu if rates else None
        if utilization and card.persistent is False and not (computing or drawing) and (used or 0) < _SMALLEST_CONTEXT:
            utilization = 0  # opening the driver started the card, and that is all that it was busy with
        drawers = {each.pid for each in drawing}
        return Reading(utilization, used, total, [_process(each, each.pid in drawers) for each in computing])

    def _memory(self, device: Handle) -> tuple[int, int] | None:
        """Return the memory that is used, and all of it. The call's first version counts the driver's own as used."""
        memory = optional(self._nvml.structure, "DeviceGetMemoryInfo_v2", device, nvml.MemoryV2)
        figures = memory or optional(self._nvml.structure, "DeviceGetMemoryInfo", device, nvml.Memory)
        return (figures.used, figures.total) if figures and figures.total else None

    def _processes(self, kind: str, device: Handle) -> list[nvml.ProcessInfo]:
        """Return the Compute or Graphics processes. Drivers before 510 have only the second version of the call."""
        for version in (3, 2):
            found = optional(self._nvml.processes, f"DeviceGet{kind}RunningProcesses_v{version}", device)
            if found is not None:
                return found
        return []

    def link(self, card: str, other: str) -> Link:
        pair = self._known[card].handle, self._known[other].handle
        status = optional(self._nvml.number, "DeviceGetP2PStatus", *pair, nvml.P2P_CAPS_INDEX_NVLINK)
        level = optional(self._nvml.number, "DeviceGetTopologyCommonAncestor", *pair)
        return Link(
            direct=status == nvml.P2P_STATUS_OK,
            switch=level is not None and level <= nvml.TOPOLOGY_MULTIPLE,
            socket=level is not None and level <= nvml.TOPOLOGY_NODE,
        )


def _process(info: nvml.ProcessInfo, draws: bool = False) -> Process:
    return Process(info.pid, None if info.usedGpuMemory == nvml.VALUE_NOT_AVAILABLE else info.usedGpuMemory, draws)


def _unified_memory(processes: list[nvml.ProcessInfo]) -> tuple[int | None, int]:
    """Return what these processes hold of the machine's memory through the GPU, and all of that memory."""
    held = {each.pid: each.usedGpuMemory for each in processes}.values()
    used = None if nvml.VALUE_NOT_AVAILABLE in held else sum(held)
    return used, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
