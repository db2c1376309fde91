"""Finds GPUs through NVIDIA's management library."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from rota.engines.local.gpus.devices import Device, capabilities, card_device
from rota.model.errors import BadInput
from rota.model.gpus import Slot, SlotKind
from rota.model.nodes import GpuProcess, Reading

T = TypeVar("T")


_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# What a healthy card answers when it has no such figure, or will not show it to this user.
_UNKNOWN = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class DriverError(Exception):
    """There are GPUs, or may be, but the driver cannot be asked about them."""


@dataclass(frozen=True, slots=True)
class Gpu:
    slot: Slot
    card: str = ""  # the UUID of the card that it is, or is part of
    devices: frozenset[Device] = frozenset()  # what a process opens to use it
    neighbours: frozenset[Device] = frozenset()  # those of its card's instances, even of ones yet to be made
    reading: Reading = field(default_factory=Reading)

    @property
    def separable(self) -> bool:
        """Whether denying devices is enough to leave a process with this slot alone."""
        return bool(self.neighbours if self.slot.kind.profile else self.devices)


@dataclass(frozen=True, slots=True)
class Discovery:
    gpus: tuple[Gpu, ...] = ()
    cards: frozenset[str] = frozenset()  # the UUIDs of those that answer
    failed: dict[int, str] = field(default_factory=dict)  # cards that do not answer, by index
    empty: tuple[int, ...] = ()  # cards in MIG mode with no instance
    driver: str | None = None
    cuda_order: bool = True  # a card's index is also its number in a process that can open them all


def discover() -> Discovery:
    """Find the GPUs.

    The library is opened anew each time: held open, it misses changes and stops admins making them.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise DriverError(_message(error)) from None
        if _has_hardware():
            raise DriverError("there is an NVIDIA card, but no libnvidia-ml.so.1") from None
        return Discovery()
    try:
        return _discover()
    except pynvml.NVMLError as error:
        raise DriverError(_message(error)) from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _message(error: Exception) -> str:
    return str(error).rstrip(".")


def _has_hardware() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return Path("/proc/driver/nvidia").exists()


def _discover() -> Discovery:
    gpus: list[Gpu] = []
    addresses, failed, empty = {}, {}, []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, pci = pynvml.nvmlDeviceGetUUID(card), _optional(pynvml.nvmlDeviceGetPciInfo, card)
            found = list(_gpus(card, uuid, index))
        except (pynvml.NVMLError, BadInput) as error:
            failed[index] = _message(error)
            continue
        addresses[uuid] = (pci.domain, pci.bus, pci.device) if pci else ()
        gpus += found
        if not found:
            empty.append(index)
    if failed and not addresses:
        raise DriverError(f"no card answers ({failed[0]})")
    # CUDA counts in PCI order, which NVML does not promise, and only the whole cards that it can use.
    whole = not (failed or empty or any(gpu.slot.kind.profile for gpu in gpus))
    cuda_order = whole and list(addresses.values()) == sorted(addresses.values())
    driver = pynvml.nvmlSystemGetDriverVersion()
    return Discovery(tuple(gpus), frozenset(addresses), failed, tuple(empty), driver, cuda_order)


def _gpus(card: Any, uuid: str, index: int) -> Iterator[Gpu]:
    model = pynvml.nvmlDeviceGetName(card).removeprefix("NVIDIA ")
    minor = _optional(pynvml.nvmlDeviceGetMinorNumber, card)  # WSL has no device files
    devices = frozenset() if minor is None else frozenset({card_device(minor)})
    processes = _processes(card)
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, card)
        reading = _reading(card, rates.gpu if rates else None, processes)
        yield Gpu(Slot(uuid, SlotKind(model), index), uuid, devices, reading=reading)
        return
    card_slices, keys = pynvml.nvmlDeviceGetMaxMigDeviceCount(card), capabilities(minor)
    for instance in _instances(card, card_slices):
        gi, ci = pynvml.nvmlDeviceGetGpuInstanceId(instance), pynvml.nvmlDeviceGetComputeInstanceId(instance)
        profile = re.sub(r".*\bMIG +", "", pynvml.nvmlDeviceGetName(instance))
        slot = Slot(pynvml.nvmlDeviceGetUUID(instance), SlotKind.mig(model, profile, card_slices), index)
        needed = devices | {keys[name] for name in (f"gi{gi}", f"gi{gi}/ci{ci}") if name in keys}
        # The card lists its instances' processes only for root; others must ask each instance.
        own = [each for each in processes if (each.gpuInstanceId, each.computeInstanceId) == (gi, ci)]
        yield Gpu(slot, uuid, needed, frozenset(keys.values()), _reading(instance, None, own or _processes(instance)))


def _instances(card: Any, most: int) -> Iterator[Any]:
    for number in range(most):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise


def _processes(device: Any) -> list[Any]:
    """Return the device's compute processes. Drivers before 510 have only the second version of the call."""
    found = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, device)
    return (_optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v2, device) or []) if found is None else found


def _reading(device: Any, utilization: int | None, processes: list[Any]) -> Reading:
    # The first version counts what the driver reserves as used, so an idle card would not show 0.
    memory = _optional(partial(pynvml.nvmlDeviceGetMemoryInfo, version=pynvml.nvmlMemory_v2), device)
    memory = memory or _optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    found = tuple(GpuProcess(each.pid, each.usedGpuMemory) for each in processes)
    return Reading(utilization, memory and memory.used, memory and memory.total, found)


def _optional(query: Callable[[Any], T], device: Any) -> T | None:
    """Return the query's answer, or None if the device has no such figure or will not show it to this user."""
    try:
        return query(device)
    except pynvml.NVMLError as error:
        if error.value in _UNKNOWN:
            return None
        raise
