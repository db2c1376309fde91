"""Denies character devices to a version 2 cgroup, which takes an eBPF program and nothing simpler."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import Sequence

from rota.supervisor.tree import libc

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the programs of enclosing cgroups go on applying
_CHARACTER_DEVICE = 2

_LOAD_WORD, _AND, _SET, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
_RESULT, _CONTEXT, _TYPE, _MAJOR, _MINOR = range(5)


def deny(cgroup: str, devices: Sequence[Sequence[int]]) -> None:
    code = _program(devices)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (instructions, licence))
    program = _bpf(_PROG_LOAD, struct.pack("=IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses))
    folder = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _bpf(_PROG_ATTACH, struct.pack("=IIII", folder, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
    finally:
        os.close(folder)
        os.close(program)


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
    result: int = libc.syscall(_SYS_BPF[machine], command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the device filter was refused: {os.strerror(ctypes.get_errno())}")
    return result
