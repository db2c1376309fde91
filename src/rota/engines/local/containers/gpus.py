"""Asks the daemon for a container's GPUs and their driver, and checks what it was given."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rota.engines.local.containers.daemon import About
from rota.engines.local.gpus.slots import Gpu
from rota.engines.protocol import Rejected
from rota.node.gpus.vendor import VENDOR

HINT = (
    "An admin can install NVIDIA's Container Toolkit, and run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)

_KIND = "nvidia.com/gpu"
_LIBRARIES = ["compute", "utility", "video", "graphics"]  # CUDA; NVML; NVENC and NVDEC; EGL, OpenGL and Vulkan


def gpu_mechanism(daemon: About, cdi_folders: Sequence[str]) -> str | None:
    """Return the name of the mechanism that can put the driver's libraries in a container, if there is one."""
    if daemon.reads_cdi and _cdi_names(cdi_folders):
        return "CDI"
    return "NVIDIA's runtime" if _has_hook(daemon) else None


def ask_for(gpus: Sequence[Gpu], daemon: About, cdi_folders: Sequence[str]) -> dict[str, Any]:
    """Return the part of a container's HostConfig that asks for these GPUs."""
    if not (real := [gpu.slot for gpu in gpus if not gpu.slot.simulated]):
        return {}
    known = _cdi_names(cdi_folders) if daemon.reads_cdi else set()
    # Before its version 1.15, the toolkit named cards only by index.
    names = [slot.uuid if slot.uuid in known or slot.kind.profile else str(slot.index) for slot in real]
    if known.issuperset(names):
        devices = [f"{_KIND}={name}" for name in names]
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": devices}]}
    if _has_hook(daemon):
        uuids = [slot.uuid for slot in real]
        return {"DeviceRequests": [{"Driver": "nvidia", "DeviceIDs": uuids, "Capabilities": [_LIBRARIES]}]}
    raise Rejected(f"{daemon.name} has no way to give a container GPU {real[0].index} and its driver. {HINT}")


def verify(pid: int, gpus: Sequence[Gpu]) -> None:
    """Raise Rejected unless the container has exactly these GPUs.

    A CDI file goes stale when cards move, and a daemon may say nothing of a request that it ignored.
    """
    wanted = {device for gpu in gpus for device in gpu.devices}
    given = set(VENDOR.device_files(f"/proc/{pid}/root/dev").values())
    if given != wanted and all(gpu.separable or gpu.slot.simulated for gpu in gpus):
        fault = "a GPU that is not its own" if given - wanted else "fewer GPUs than it holds"
        raise Rejected(f"Its container was given {fault}, so it was not run. {HINT}")


def _has_hook(daemon: About) -> bool:
    return daemon.name == "Docker" and bool(
        "nvidia" in daemon.runtimes or shutil.which("nvidia-container-runtime-hook")
    )


def _cdi_names(folders: Sequence[str]) -> set[str]:
    return {str(device["name"]) for spec in _cdi_specs(folders) for device in spec["devices"]}


def _cdi_specs(folders: Sequence[str]) -> Iterator[Any]:
    import yaml

    for path in (path for folder in folders for path in Path(folder).glob("*")):
        with suppress(OSError, ValueError, yaml.YAMLError, KeyError, TypeError):  # the daemon passes over those too
            if re.search(r"\.(json|yaml)$", path.name):
                spec = yaml.load(path.read_text(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
                if spec["kind"] == _KIND and all(device["name"] for device in spec["devices"]):
                    yield spec
