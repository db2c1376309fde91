"""The tag that marks a pool's machines. It holds only in the folder where it was made.

A copy of the server's folder has the same tag and the same run ids, so it would take the original's machines for its
own, or for strays. Nothing tells a copy from a folder that has been moved, so an admin must.
"""

import secrets
from contextlib import suppress
from pathlib import Path

from rota.engines.cloud.orders import OWNER_TAG
from rota.engines.protocol import Unreachable
from rota.supervisor.spool import Spool

_TAG, _WHERE = "owner", "made-in"


def owner_tag(folder: Path) -> str:
    if not (folder / _TAG).exists():
        Spool(str(folder)).swap(_TAG, secrets.token_hex(4).encode(), sync=True)
    return (folder / _TAG).read_text()


def require_original(folder: Path) -> None:
    """Raises Unreachable."""
    here = _whereabouts(folder)
    if not (folder / _WHERE).exists():
        Spool(str(folder)).swap(_WHERE, here, sync=True)
    if (folder / _WHERE).read_bytes() != here:
        raise Unreachable(
            f"the server's folder has been copied or moved, so the machines tagged {OWNER_TAG}={owner_tag(folder)} "
            f"may be another server's. If that one is gone for good, delete {folder / _WHERE}. "
            "If not, add a pool with another name"
        )


def _whereabouts(folder: Path) -> bytes:
    machine = b""
    with suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes().strip()
    return b"%s %d %s" % (machine, folder.stat().st_ino, bytes(folder.resolve()))
