"""Keeps a job from opening other GPUs' device files, with Landlock, which needs neither root nor a namespace.

Landlock can only allow. So a few files are denied by allowing everything that lies beside the paths to them.
"""

from __future__ import annotations

import ctypes
import os
import stat
import struct
from contextlib import suppress
from typing import Collection

from rota.node.isolation import kernel
from rota.node.processes import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION, _PATH_BENEATH = 1, 1
_OPEN = 1 << 1 | 1 << 2  # a file, to write or to read
_MOVE = 1 << 13  # a file to another folder, which every ruleset denies unless it allows it


def available() -> bool:
    """Return whether the kernel has Landlock 2, from Linux 5.19. Under version 1, no file could change folders."""
    version: int = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _GET_VERSION)
    return version >= 2


def deny(paths: Collection[str]) -> None:
    """Keep this process and its descendants from opening these files. Setuid programs stop working too."""
    handled = struct.pack("=Q", _OPEN | _MOVE)
    ruleset = kernel.call(libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    try:
        _allow_all_but(paths, "/", ruleset)
        kernel.no_new_privileges()
        kernel.call(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow_all_but(denied: Collection[str], folder: str, ruleset: int) -> None:
    for path in (folder + name for name in os.listdir(folder)):
        if any(each.startswith(f"{path}/") for each in denied):
            _allow_all_but(denied, f"{path}/", ruleset)
        elif path not in denied:
            with suppress(OSError):  # it has just gone, or is a mount that is dead
                _allow(path, ruleset)


def _allow(path: str, ruleset: int) -> None:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # a link may lead to a file that is denied
    try:
        rights = _OPEN | _MOVE if stat.S_ISDIR(os.fstat(fd).st_mode) else _OPEN
        kernel.call(libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0))
    finally:
        os.close(fd)
