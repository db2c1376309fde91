"""Ways to wait for a server that keeps being killed."""

import time

from rota.model.errors import RotaError

PATIENCE = 300


def outwait(find, seconds):
    """Return nothing as soon as `find` finds nothing, or else what it still finds after that long."""
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


def insist(call, passing):
    """Make a call again and again, until it does not raise the `passing` error."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call()
        except passing as error:
            if time.monotonic() > deadline:
                raise RotaError(f"{error} That has lasted for {PATIENCE} seconds.") from None
            time.sleep(0.1)
