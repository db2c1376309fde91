"""Tells from files alone whether CUDA could start here: its device files, its library, and that library's version.

Starting CUDA would be surer, but takes up to seconds, and hangs when the driver does.
"""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress
from typing import Mapping

from rota.node.gpus.model import DriverError
from rota.node.gpus.nvidia import devices

_CUDA, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
_LINKER_CACHE = "/etc/ld.so.cache"
_LIBRARY_FOLDERS = (
    *(f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib"),
    "/usr/local/nvidia/lib64",  # GKE
    "/run/opengl-driver/lib",  # NixOS
)
_WITHOUT_CARD_FILES = ("/dev/dxg", "/dev/nvgpu", "/dev/nvhost-gpu")  # WSL and Jetson
_OTHER_VENDORS = ("/dev/kfd", "/dev/accel", "/dev/dri/renderD128")
_VERSION = r"\d{3,}\.\d+(?:\.\d+)?"


def require_usable(environment: Mapping[str, str]) -> None:
    if any(map(os.path.exists, _WITHOUT_CARD_FILES)):
        return
    if not _has_device_files():
        if devices.has_hardware():
            devices.make("nvidia-smi", "-L")  # after a boot, the first program to ask for the files makes them
        elif any(map(os.path.exists, _OTHER_VENDORS)):  # Slurm counts every maker's cards as `gpu`
            return
        if not _has_device_files():
            raise DriverError(
                "there are no NVIDIA device files, so the driver is not loaded or they were not passed in"
            )
    _require_access()
    _require_library(environment)


def loaded_version() -> str | None:
    """Return the version of the driver's kernel module, or None if there is none."""
    found = re.search(_VERSION, devices.text_of("/proc/driver/nvidia/version").partition("\n")[0])
    return found[0] if found else None


def upgraded(loaded: str | None, installed: str | None) -> str:
    """Return the words for a driver whose libraries no longer match its kernel module."""
    versions = f"libraries {installed}, kernel module {loaded}: " if loaded and installed else ""
    return f"the driver was upgraded, and the machine needs a reboot ({versions}version mismatch)"


def _has_device_files() -> bool:
    return os.path.exists(devices.CONTROL) and bool(devices.card_files())


def _require_access() -> None:
    try:
        os.close(os.open(devices.CONTROL, os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EACCES:
            raise
        raise DriverError(f"{devices.CONTROL} cannot be opened ({error.strerror})") from None
    # Opening a card may start it, which takes seconds. access() asks the device cgroup too, and starts nothing.
    if not any(os.access(path, os.R_OK | os.W_OK, effective_ids=True) for path in devices.card_files()):
        raise DriverError("the device file of every card is closed")


def _require_library(environment: Mapping[str, str]) -> None:
    """Require CUDA's library, in a version that fits the kernel module.

    An image or an environment may have stray copies, so one that fits is enough. If none of the driver's libraries is
    found, nothing is known: some sites keep them in a folder that the job's own `module load` adds.
    """
    folders = [*filter(None, environment.get("LD_LIBRARY_PATH", "").split(":")), *_LIBRARY_FOLDERS, *_cached_folders()]
    found = [path for folder in folders for name in (_CUDA, _NVML) if os.path.exists(path := f"{folder}/{name}")]
    if not found:
        return
    if not any(path.endswith(_CUDA) for path in found):
        raise DriverError(f"the driver's library, {_CUDA}, is not installed")
    # Each is a link to a file that is named for its version. One that is not could be any version.
    named = [re.search(rf"\.so\.({_VERSION})$", os.path.realpath(path)) for path in found]
    versions = [each[1] for each in named if each]
    if (loaded := loaded_version()) and len(versions) == len(found) and loaded not in versions:
        raise DriverError(upgraded(loaded, versions[0]))


def _cached_folders() -> list[str]:
    """Return the folders in which the dynamic linker's cache lists CUDA's library."""
    with suppress(OSError), open(_LINKER_CACHE, "rb") as file:
        starts = file.read().split(f"/{_CUDA}\0".encode())[:-1]
        return [os.fsdecode(each.rpartition(b"\0")[2]) for each in starts]
    return []
