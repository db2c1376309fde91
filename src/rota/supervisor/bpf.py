"""Attaches small eBPF programs to version 2 cgroups. A program goes when its cgroup does."""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import contextmanager
from typing import Iterable, Iterator, NamedTuple

from rota.supervisor.tree import libc

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _PROG_GET_FD_BY_ID, _OBJ_GET_INFO_BY_FD, _PROG_QUERY = 5, 8, 9, 13, 15, 16
_ALLOW_MULTI = 2  # the programs of enclosing cgroups go on applying
_MOST_PROGRAMS = 64  # on one cgroup
_NAME_IN_INFO = slice(64, 80)

LOAD_WORD, LOAD_POINTER, STORE_WORD = 0x61, 0x79, 0x63
AND, SET, SKIP_IF, SKIP_UNLESS, EXIT = 0x57, 0xB7, 0x15, 0x55, 0x95
RESULT, CONTEXT = 0, 1  # registers. A result of 0 refuses, and 1 allows.


class Hook(NamedTuple):
    program_type: int
    attach_type: int


DEVICES, ARRIVING, LEAVING = Hook(15, 6), Hook(8, 0), Hook(8, 1)


def instruction(code: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)


def attach(cgroup: str, hook: Hook, program: Iterable[bytes], name: str = "") -> None:
    """With a `name`, of up to 15 letters, digits and underscores, it can be found again and taken back."""
    code = b"".join(program)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (instructions, licence))
    load = struct.pack("=IIQQ24x16s", hook.program_type, len(code) // 8, *addresses, name.encode())
    with _closing(_bpf(_PROG_LOAD, load)) as loaded, _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        _bpf(_PROG_ATTACH, struct.pack("=IIII", folder, loaded, hook.attach_type, _ALLOW_MULTI))


def is_attached(cgroup: str, hook: Hook, name: str) -> bool:
    with _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        return bool(list(_attached(folder, hook, name)))


def detach(cgroup: str, hook: Hook, name: str) -> None:
    with _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
        for program in _attached(folder, hook, name):
            _bpf(_PROG_DETACH, struct.pack("=III", folder, program, hook.attach_type))


def _attached(folder: int, hook: Hook, name: str) -> Iterator[int]:
    ids = (ctypes.c_uint32 * _MOST_PROGRAMS)()
    _bpf(_PROG_QUERY, struct.pack("=IIIIQI", folder, hook.attach_type, 0, 0, ctypes.addressof(ids), len(ids)))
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


def _bpf(command: int, attributes: bytes) -> int:
    machine = os.uname().machine
    if machine not in _SYS_BPF:
        raise OSError(f"cgroup filters are not supported on {machine}")
    room = ctypes.create_string_buffer(attributes, 128)  # the kernel writes some answers here
    result: int = libc.syscall(_SYS_BPF[machine], command, room, len(room))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the cgroup's filter was refused: {os.strerror(ctypes.get_errno())}")
    return result
