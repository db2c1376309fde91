"""Denies character devices to a version 2 cgroup, which takes an eBPF program and nothing simpler."""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import contextmanager
from typing import Iterator, Sequence

from rota.supervisor.tree import libc

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _PROG_GET_FD_BY_ID, _OBJ_GET_INFO_BY_FD, _PROG_QUERY = 5, 8, 9, 13, 15, 16
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the programs of enclosing cgroups go on applying
_CHARACTER_DEVICE = 2
_MOST_PROGRAMS = 64  # on one cgroup
_NAME_IN_INFO = slice(64, 80)

_LOAD_WORD, _AND, _SET, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
_RESULT, _CONTEXT, _TYPE, _MAJOR, _MINOR = range(5)


def deny(cgroup: str, devices: Sequence[Sequence[int]], name: str = "") -> None:
    """With a `name`, of up to 15 letters, digits and underscores, it can be found again and taken back."""
    code = _program(devices)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (instructions, licence))
    load = struct.pack("=IIQQ24x16s", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses, name.encode())
    with _closing(_bpf(_PROG_LOAD, load)) as program, _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        _bpf(_PROG_ATTACH, struct.pack("=IIII", folder, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))


def is_denying(cgroup: str, name: str) -> bool:
    with _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        return bool(list(_attached(folder, name)))


def allow(cgroup: str, name: str) -> None:
    with _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        for program in _attached(folder, name):
            _bpf(_PROG_DETACH, struct.pack("=III", folder, program, _ATTACH_CGROUP_DEVICE))


def _attached(folder: int, name: str) -> Iterator[int]:
    ids = (ctypes.c_uint32 * _MOST_PROGRAMS)()
    _bpf(_PROG_QUERY, struct.pack("=IIIIQI", folder, _ATTACH_CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids)))
    for number in filter(None, ids):
        info = ctypes.create_string_buffer(_NAME_IN_INFO.stop)
        with _closing(_bpf(_PROG_GET_FD_BY_ID, struct.pack("=I", number))) as program:
            _bpf(_OBJ_GET_INFO_BY_FD, struct.pack("=IIQ", program, len(info), ctypes.addressof(info)))
            if info.raw[_NAME_IN_INFO].rstrip(b"\0") == name.encode():
                yield program


@contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _program(devices: Sequence[Sequence[int]]) -> bytes:
    """The kernel passes three words: the access and device type, the major, and the minor."""
    code = [
        _instruction(_LOAD_WORD, _TYPE, source=_CONTEXT, offset=0),
        _instruction(_AND, _TYPE, value=0xFFFF),
        _instruction(_LOAD_WORD, _MAJOR, source=_CONTEXT, offset=4),
        _instruction(_LOAD_WORD, _MINOR, source=_CONTEXT, offset=8),
    ]
    for major, minor in devices:
        code += [
            _instruction(_SKIP_UNLESS, _TYPE, offset=4, value=_CHARACTER_DEVICE),
            _instruction(_SKIP_UNLESS, _MAJOR, offset=3, value=major),
            _instruction(_SKIP_UNLESS, _MINOR, offset=2, value=minor),
            _instruction(_SET, _RESULT, value=0),
            _instruction(_EXIT),
        ]
    return b"".join([*code, _instruction(_SET, _RESULT, value=1), _instruction(_EXIT)])


def _instruction(code: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    machine = os.uname().machine
    if machine not in _SYS_BPF:
        raise OSError(f"device filters are not supported on {machine}")
    room = ctypes.create_string_buffer(attributes, 128)  # the kernel writes some answers here
    result: int = libc.syscall(_SYS_BPF[machine], command, room, len(room))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the device filter was refused: {os.strerror(ctypes.get_errno())}")
    return result
