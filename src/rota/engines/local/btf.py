"""Reads the layout of the running kernel's structures from its BPF Type Format data."""

import struct
from pathlib import Path

_VMLINUX = Path("/sys/kernel/btf/vmlinux")
_HEADER, _TYPE, _MEMBER = struct.Struct("=4x5I"), struct.Struct("=II4x"), struct.Struct("=I4xI")
_STRUCT = 4
# The bytes that follow a type's record, by its kind: once, and for each of its members.
_ONCE = {1: 4, 3: 12, 14: 4, 17: 4}
_EACH = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}


def offset_of(structure: str, member: str) -> int:
    """Return a member's offset in bytes. Raise OSError if the kernel does not describe it."""
    data = _VMLINUX.read_bytes()
    start, types_at, types_size, names_at, _ = _HEADER.unpack_from(data)
    names = data[start + names_at :]
    structure_name, member_name = (names.find(f"\0{name}\0".encode()) + 1 for name in (structure, member))
    at = start + types_at
    while structure_name and member_name and at < start + types_at + types_size:
        name, info = _TYPE.unpack_from(data, at)
        kind, count, body = info >> 24 & 0x1F, info & 0xFFFF, at + _TYPE.size
        at = body + _ONCE.get(kind, 0) + count * _EACH.get(kind, 0)
        if (kind, name) == (_STRUCT, structure_name):
            members: dict[int, int] = dict(_MEMBER.iter_unpack(data[body:at]))
            if member_name in members:
                return (members[member_name] & 0xFFFFFF) // 8
    raise OSError(f"the kernel does not describe {structure}.{member}")
