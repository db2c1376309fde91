"""Waits for a process that is not this one's child. Some builds of Python have no pidfd_open."""

import time


def ends_within(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _alive(pid):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *_, threads = file.read().rpartition(b")")[2].split()[:18]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state != b"Z" or threads != b"1"  # its files stay open until its last thread is gone
