"""The `Vendor` interface for NVIDIA's cards. gpus/vendor.py describes each call."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, ContextManager, Mapping, Sequence

from rota.node.gpus.model import Device
from rota.node.gpus.nvidia import devices, installation

if TYPE_CHECKING:
    from rota.node.gpus.vendor import Driver


class Nvidia:
    name = "NVIDIA"
    tool = "nvidia-smi"
    persistence_command = "nvidia-smi -pm 1"
    visible_variable = "CUDA_VISIBLE_DEVICES"
    shared_devices: Sequence[str] = ("nvidia[!0-9-]*", "nvidia-[!c]*", "dxg")
    card_devices: Sequence[Device] = [devices.of_card(minor) for minor in range(64)]

    def driver(self) -> ContextManager[Driver | None]:
        from rota.node.gpus.nvidia.driver import opened  # a supervisor that reads no GPU need not load it

        return opened()

    def device_files(self, dev: str = "/dev") -> dict[str, Device]:
        return devices.files(dev)

    def make_device_files(self) -> None:
        if not os.path.exists("/dev/nvidia-uvm"):
            devices.make("nvidia-modprobe", "-u", "-c", "0")

    def is_device_file(self, path: str) -> bool:
        return path.startswith("/dev/nvidia")

    def is_installed(self) -> bool:
        return os.path.exists(devices.CONTROL)

    def require_usable(self, environment: Mapping[str, str]) -> None:
        installation.require_usable(environment)

    def variables(self, names: Sequence[str], uuids: Sequence[str]) -> dict[str, str]:
        return {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            self.visible_variable: ",".join(names),
            "NVIDIA_VISIBLE_DEVICES": ",".join(uuids) or "void",
        }
