"""This process's terminal and standard input, for the commands that connect them to a job."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack

LINUX_SIGINT = 2  # jobs run on Linux, whatever this machine is


def window() -> tuple[int, int]:
    """Return the terminal's size as rows and columns."""
    try:
        columns, rows = os.get_terminal_size(1)
    except OSError:
        return 24, 80
    return rows, columns


def make_raw(restore: ExitStack) -> None:
    """Put the terminal in raw mode until `restore` is closed."""
    import termios
    import tty

    restore.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
    tty.setraw(0, termios.TCSADRAIN)


def read_input() -> bytes:
    """Read the next bytes of standard input. Return empty bytes at its end, or if it cannot be read."""
    try:
        # Reading the terminal from the background would stop this process.
        if sys.platform != "win32" and os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
            return b""
        return os.read(0, 1 << 18)
    except OSError:
        return b""
