"""Finds GPUs through NVIDIA's management library."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from rota.engines.local.devices import Device, card_device, mig_devices
from rota.model.errors import BadInput
from rota.model.gpus import Slot, SlotKind
from rota.model.nodes import GpuProcess, Reading

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# What a healthy card answers when it has no such figure, or will not show it to this user.
_UNKNOWN = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

T = TypeVar("T")


class DriverError(Exception):
    """There are GPUs, or may be, but the driver cannot be asked about them."""


@dataclass(frozen=True, slots=True)
class Gpu:
    slot: Slot
    devices: frozenset[Device] = frozenset()  # what a process opens to use it
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True, slots=True)
class Discovery:
    gpus: tuple[Gpu, ...] = ()
    failed: dict[int, str] = field(default_factory=dict)  # cards that do not answer, by index
    empty: tuple[int, ...] = ()  # cards in MIG mode with no instance
    driver: str | None = None


def discover(root: Path = Path("/")) -> Discovery:
    """The library is opened anew each time: held open, it misses changes and stops admins making them."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise DriverError(str(error)) from None
        if _has_hardware(root):
            raise DriverError("there is an NVIDIA card, but no libnvidia-ml.so.1") from None
        return Discovery()
    try:
        return _discover(root)
    except pynvml.NVMLError as error:
        raise DriverError(str(error)) from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _has_hardware(root: Path) -> bool:
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return (root / "proc/driver/nvidia").exists()


def _discover(root: Path) -> Discovery:
    gpus: list[Gpu] = []
    failed, empty = {}, []
    for index in range(pynvml.nvmlDeviceGetCount()):  # NVML counts in PCI order
        try:
            found = list(_card(index, root))
        except (pynvml.NVMLError, BadInput) as error:
            failed[index] = str(error)
            continue
        gpus += found
        empty += [] if found else [index]
    return Discovery(tuple(gpus), failed, tuple(empty), pynvml.nvmlSystemGetDriverVersion())


def _card(index: int, root: Path) -> Iterator[Gpu]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    model = pynvml.nvmlDeviceGetName(card).removeprefix("NVIDIA ")
    minor = _optional(pynvml.nvmlDeviceGetMinorNumber, card)  # WSL has no device files
    devices = frozenset() if minor is None else frozenset({card_device(minor)})
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or []
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, card)
        slot = Slot(pynvml.nvmlDeviceGetUUID(card), SlotKind(model), index)
        yield Gpu(slot, devices, _reading(card, rates.gpu if rates else None, processes))
        return
    card_slices = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)
    for instance in _instances(card, card_slices):
        ids = (pynvml.nvmlDeviceGetGpuInstanceId(instance), pynvml.nvmlDeviceGetComputeInstanceId(instance))
        profile = re.sub(r".*\bMIG +", "", pynvml.nvmlDeviceGetName(instance))
        slot = Slot(pynvml.nvmlDeviceGetUUID(instance), SlotKind.mig(model, profile, card_slices), index)
        # The card lists its instances' processes only for root; others must ask each instance.
        own = [each for each in processes if (each.gpuInstanceId, each.computeInstanceId) == ids]
        own = own or _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, instance) or []
        yield Gpu(slot, devices | mig_devices(root, minor, *ids), _reading(instance, None, own))


def _instances(card: Any, most: int) -> Iterator[Any]:
    for number in range(most):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise


def _reading(device: Any, utilization: int | None, processes: list[Any]) -> Reading:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    found = tuple(GpuProcess(each.pid, each.usedGpuMemory) for each in processes)
    return Reading(utilization, memory and memory.used, memory and memory.total, found)


def _optional(query: Callable[[Any], T], device: Any) -> T | None:
    try:
        return query(device)
    except pynvml.NVMLError as error:
        if error.value in _UNKNOWN:
            return None
        raise
