"""Calls NVIDIA's management library, NVML, by ctypes. Names, layouts and numbers are those of nvml.h."""

from __future__ import annotations

import ctypes
from ctypes import Structure, byref, c_char, c_uint, c_ulonglong, c_void_p
from typing import Any, Callable, TypeVar

from rota.node.gpus.model import DriverError

LIBRARY = "libnvidia-ml.so.1"
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, INSUFFICIENT_SIZE = 3, 4, 6, 7
FUNCTION_NOT_FOUND, LIB_RM_VERSION_MISMATCH = 13, 18
VALUE_NOT_AVAILABLE = c_ulonglong(-1).value
TOPOLOGY_MULTIPLE, TOPOLOGY_NODE = 20, 40  # several PCIe switches; one NUMA node
P2P_CAPS_INDEX_NVLINK, P2P_STATUS_OK = 2, 0

_LONGEST_TEXT = 96

Handle = c_void_p
T = TypeVar("T")
S = TypeVar("S", bound=Structure)


class PciInfo(Structure):
    _fields_ = (
        ("busIdLegacy", c_char * 16),
        *((name, c_uint) for name in ("domain", "bus", "device", "pciDeviceId", "pciSubSystemId")),
        ("busId", c_char * 32),
    )


class Utilization(Structure):
    _fields_ = (("gpu", c_uint), ("memory", c_uint))


class Memory(Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class MemoryV2(Structure):
    _fields_ = (("version", c_uint), *((name, c_ulonglong) for name in ("total", "reserved", "free", "used")))

    def __init__(self) -> None:
        super().__init__(version=ctypes.sizeof(self) | 2 << 24)


class ProcessInfo(Structure):
    _fields_ = (
        ("pid", c_uint),
        ("usedGpuMemory", c_ulonglong),
        ("gpuInstanceId", c_uint),
        ("computeInstanceId", c_uint),
    )


class NvmlError(DriverError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Nvml:
    """The loaded library. A function is named without its `nvml`, and a call that fails raises NvmlError."""

    def __init__(self) -> None:
        """Load the library. Raises OSError if there is none."""
        self._library = ctypes.CDLL(LIBRARY)
        self._library.nvmlErrorString.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"nvml{name}", None)
        if code := function(*arguments) if function else FUNCTION_NOT_FOUND:
            raise NvmlError(code, self._library.nvmlErrorString(code).decode().rstrip("."))

    def number(self, name: str, *arguments: object) -> int:
        self.call(name, *arguments, byref(answer := c_uint()))
        return answer.value

    def handle(self, name: str, *arguments: object) -> Handle:
        self.call(name, *arguments, byref(answer := Handle()))
        return answer

    def text(self, name: str, *arguments: object) -> str:
        self.call(name, *arguments, answer := ctypes.create_string_buffer(_LONGEST_TEXT), _LONGEST_TEXT)
        return answer.value.decode(errors="replace")

    def structure(self, name: str, device: Handle, kind: type[S]) -> S:
        self.call(name, device, byref(answer := kind()))
        return answer

    def is_in_mig_mode(self, card: Handle) -> bool:
        self.call("DeviceGetMigMode", card, byref(current := c_uint()), byref(c_uint()))
        return bool(current.value)

    def processes(self, name: str, device: Handle) -> list[ProcessInfo]:
        count = c_uint(32)
        while True:
            found = (ProcessInfo * count.value)()
            try:
                self.call(name, device, byref(count), found)
                return list(found[: count.value])
            except NvmlError as error:
                if error.code != INSUFFICIENT_SIZE:
                    raise
            count.value = 2 * max(count.value, len(found))  # more may start meanwhile


def optional(query: Callable[..., T], *arguments: Any) -> T | None:
    """Return the query's answer, or None if the device has no such figure or will not show it to this user."""
    try:
        return query(*arguments)
    except NvmlError as error:
        if error.code in (NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND):
            return None
        raise
