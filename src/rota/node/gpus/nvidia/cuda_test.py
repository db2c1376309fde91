"""Tries CUDA with nothing but the driver, for `rota doctor --test`, which sends this file's text in a job.

`python cuda_test.py KEY [--unmasked] [--hold SECONDS]` prints `rota-test {KEY: RESULT}`. With `--unmasked` it ignores
CUDA_VISIBLE_DEVICES, and only lists the cards. Otherwise it writes to each card, and reads that back.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import time
import uuid

_NO_DEVICE = 100
_SIZE, _PATTERN = 1 << 20, 0x5A


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise CudaError("libcuda.so.1 cannot be loaded") from None

    def call(self, name: str, *arguments: object, allowed: int = 0) -> int:
        code: int = getattr(self._library, name)(*arguments)
        if code not in (0, allowed):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(text))
            raise CudaError(f"{name} gave {(text.value or b'an unknown error').decode()} ({code})")
        return code

    def number(self, name: str, *arguments: object) -> int:
        value = ctypes.c_int()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value

    def devices(self) -> list[int]:
        if self.call("cuInit", 0, allowed=_NO_DEVICE):
            return []
        return [self.number("cuDeviceGet", place) for place in range(self.number("cuDeviceGetCount"))]

    def uuid(self, device: int) -> str:
        """Return a card's UUID. From CUDA 11.4, a MIG instance has its own."""
        data = ctypes.create_string_buffer(16)
        is_recent = hasattr(self._library, "cuDeviceGetUuid_v2")
        self.call("cuDeviceGetUuid_v2" if is_recent else "cuDeviceGetUuid", data, device)
        return str(uuid.UUID(bytes=data.raw))

    def try_memory(self, device: int) -> None:
        context, address, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(_SIZE)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(address), size)
        self.call("cuMemsetD8_v2", address, ctypes.c_ubyte(_PATTERN), size)
        self.call("cuMemcpyDtoH_v2", copy := ctypes.create_string_buffer(_SIZE), address, size)
        if copy.raw != bytes([_PATTERN]) * _SIZE:
            raise CudaError("the card's memory did not hold what was written to it")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("key")
    parser.add_argument("--unmasked", action="store_true")
    parser.add_argument("--hold", type=float, default=0)
    args = parser.parse_args()
    if args.unmasked:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    result: dict[str, object] = {"cards": None, "error": None, "version": None}
    try:
        cuda = Cuda()
        version = cuda.number("cuDriverGetVersion")
        result["version"] = f"{version // 1000}.{version % 1000 // 10}"
        devices = cuda.devices()
        result["cards"] = [cuda.uuid(device) for device in devices]
        for device in () if args.unmasked else devices:
            cuda.try_memory(device)
    except CudaError as error:
        result["error"] = str(error)
    print("rota-test", json.dumps({args.key: result}), flush=True)
    time.sleep(args.hold)


if __name__ == "__main__":
    main()
