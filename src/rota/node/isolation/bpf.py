"""Assembles small eBPF programs and attaches them to version 2 cgroups. A program goes when its cgroup does.

The device filter is here too, since a version 2 cgroup has no simpler way to deny a device.
"""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import contextmanager
from typing import ContextManager, Iterable, Iterator, NamedTuple, Sequence, Union

from rota.node.processes import libc

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _PROG_GET_FD_BY_ID, _OBJ_GET_INFO_BY_FD, _PROG_QUERY = 5, 8, 9, 13, 15, 16
_MAP_CREATE, _LRU_HASH = 0, 9
_LOAD_WIDE, _MAP_BY_FD = 0x18, 1
# The kernel lets only a program that is declared compatible with the GPL read the uid of a socket.
_LICENCE = b"Dual BSD/GPL"
_ALLOW_MULTI = 2  # the programs of enclosing cgroups go on applying
_MOST_PROGRAMS = 64  # on one cgroup
_NAME_IN_INFO = slice(64, 80)

LOAD_BYTE, LOAD_WORD, LOAD_POINTER, SET_WORD, STORE_WORD, STORE_POINTER = 0x71, 0x61, 0x79, 0x62, 0x63, 0x7B
SET, COPY, ADD, ADD_REGISTER, SUBTRACT_REGISTER, AND, SHIFT_LEFT = 0xB7, 0xBF, 0x07, 0x0F, 0x1F, 0x57, 0x67
JUMP, SKIP_IF, SKIP_IF_WORD, SKIP_UNLESS, SKIP_UNLESS_WORD, CALL, EXIT = 0x05, 0x15, 0x16, 0x55, 0x56, 0x85, 0x95
RESULT, CONTEXT, STACK = 0, 1, 10  # registers. A result of 0 refuses, and 1 allows.
_CHARACTER_DEVICE = 2
_TYPE, _MAJOR, _MINOR = 2, 3, 4  # the device filter's registers


class Hook(NamedTuple):
    program_type: int
    attach_type: int


DEVICES, ARRIVING, LEAVING = Hook(15, 6), Hook(8, 0), Hook(8, 1)


class Jump(NamedTuple):
    """A jump to a label, taken if the register compares with the value as `code` says."""

    code: int
    register: int
    value: int
    label: str

    def encode(self, distance: int) -> bytes:
        return instruction(self.code, self.register, offset=distance, value=self.value)


Program = Iterable[Union[bytes, Jump, str]]  # instructions, jumps and labels


def instruction(code: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhI", code, source << 4 | register, offset, value & 0xFFFFFFFF)


def load_map(register: int, fd: int) -> Program:
    return instruction(_LOAD_WIDE, register, source=_MAP_BY_FD, value=fd), instruction(0)


def lru_map(key_size: int, value_size: int, entries: int) -> ContextManager[int]:
    """Make a hash map and yield its descriptor. The programs that use the map keep it alive."""
    return _closing(_bpf(_MAP_CREATE, struct.pack("=IIII", _LRU_HASH, key_size, value_size, entries)))


def _assemble(program: Program) -> bytes:
    labels: dict[str, int] = {}
    body: list[bytes | Jump] = []
    for item in program:
        if isinstance(item, str):
            labels[item] = len(body)
        else:
            body.append(item)
    return b"".join(
        item if isinstance(item, bytes) else item.encode(labels[item.label] - at) for at, item in enumerate(body, 1)
    )


def attach(cgroup: str, hook: Hook, program: Program, name: str = "") -> None:
    """Load a program and attach it to a cgroup.

    With a `name`, of up to 15 letters, digits and underscores, it can be found again and detached.
    """
    with _closing(load(hook, program, name)) as loaded:
        attach_loaded(cgroup, hook, loaded)


def load(hook: Hook, program: Program, name: str = "") -> int:
    """Have the kernel verify and compile the program, and return its descriptor."""
    code = _assemble(program)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(_LICENCE)
    addresses = map(ctypes.addressof, (instructions, licence))
    return _bpf(_PROG_LOAD, struct.pack("=IIQQ24x16s", hook.program_type, len(code) // 8, *addresses, name.encode()))


def attach_loaded(cgroup: str, hook: Hook, loaded: int) -> None:
    with _closing(os.open(cgroup, os.O_DIRECTORY)) as folder:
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
    buffer = ctypes.create_string_buffer(attributes, 128)  # the kernel writes some answers here
    result: int = libc.syscall(_SYS_BPF[machine], command, buffer, len(buffer))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the cgroup's filter was refused: {os.strerror(ctypes.get_errno())}")
    return result


def deny(cgroup: str, devices: Sequence[Sequence[int]], name: str = "") -> None:
    """Deny a cgroup the character devices with those major and minor numbers. With a `name`, `allow` can undo it."""
    attach(cgroup, DEVICES, _device_filter(devices), name)


def is_denying(cgroup: str, name: str) -> bool:
    return is_attached(cgroup, DEVICES, name)


def allow(cgroup: str, name: str) -> None:
    detach(cgroup, DEVICES, name)


def _device_filter(devices: Sequence[Sequence[int]]) -> Iterator[bytes]:
    """Yield the device filter.

    The kernel passes it three words: the access and device type, the major, and the minor.
    """
    yield instruction(LOAD_WORD, _TYPE, source=CONTEXT, offset=0)
    yield instruction(AND, _TYPE, value=0xFFFF)
    yield instruction(LOAD_WORD, _MAJOR, source=CONTEXT, offset=4)
    yield instruction(LOAD_WORD, _MINOR, source=CONTEXT, offset=8)
    for major, minor in devices:
        yield instruction(SKIP_UNLESS, _TYPE, offset=4, value=_CHARACTER_DEVICE)
        yield instruction(SKIP_UNLESS, _MAJOR, offset=3, value=major)
        yield instruction(SKIP_UNLESS, _MINOR, offset=2, value=minor)
        yield instruction(SET, RESULT, value=0)
        yield instruction(EXIT)
    yield instruction(SET, RESULT, value=1)
    yield instruction(EXIT)
