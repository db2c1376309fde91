"""Writes and removes the systemd units of an installed server, whose sources are in systemd/.

    python -m rota.install.units refresh GRACE   the server runs this once it has started
    python -m rota.install.units close-gpus      rota-enforce.service runs this before anyone can log in

An upgrade is carried out by the earlier release, which does not know the new units. So each release writes its own, and
only once it is known to work, since a failed upgrade goes back to a release that needs the earlier ones.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rota.install import layout, programs
from rota.node.spool import Spool

JOBS, ENFORCE = "rota-jobs.service", "rota-enforce.service"

_FOLDER = layout.UNIT.parent
_HEADER = "# Written by `rota server install`."
_MOUNT_ORDER = _FOLDER / "mount.d" / "rota.conf"
_SHUTDOWN_LIMITS = [_FOLDER / f"{name}.target.d" / "rota.conf" for name in ("poweroff", "reboot", "soft-reboot")]
_USUAL_SHUTDOWN_LIMIT = 1800  # seconds after which systemd forces a shutdown
_LONG_GRACE = 600  # a shorter one fits in that, with the stage-out and all else


def systemctl(*arguments: str) -> str:
    return programs.output("systemctl", *arguments, failure=f"systemctl {arguments[0]} failed")


def write() -> bool:
    """Write the units, and return whether any has changed."""
    texts = {_FOLDER / source.name: source.read_text() for source in Path(__file__).with_name("systemd").iterdir()}
    # A mount with `nofail` comes before no target, and would be unmounted as soon as a shutdown began.
    texts[_MOUNT_ORDER] = f"{_HEADER}\n[Unit]\nBefore={JOBS}\n"
    changed = [_put(path, text) for path, text in texts.items()]
    return any(changed)


def remove() -> None:
    for path in (layout.UNIT, _FOLDER / JOBS, _FOLDER / ENFORCE):
        path.unlink(missing_ok=True)
    for path in (_MOUNT_ORDER, *_SHUTDOWN_LIMITS):
        _remove_drop_in(path)


def refresh(grace: float) -> None:
    """Bring the units up to date with this release, and with the longest grace period that a job has."""
    if not layout.UNIT.exists() or not layout.UNIT.read_text().startswith(_HEADER):
        return  # an admin wrote their own
    of_running_jobs = (Spool(str(path)).grace() for path in layout.HOME.glob("spool/*"))
    if write() | _allow_for(max([grace, *of_running_jobs])):
        systemctl("daemon-reload")
        systemctl("start", "--no-block", JOBS)


def _allow_for(grace: float) -> bool:
    """Lengthen systemd's limit on a whole shutdown if the grace period needs that. Return whether it has changed."""
    text = f"{_HEADER}\n[Unit]\nJobTimeoutSec={_USUAL_SHUTDOWN_LIMIT + round(grace)}\n"
    changed = [_put(path, text) if grace > _LONG_GRACE else _remove_drop_in(path) for path in _SHUTDOWN_LIMITS]
    return any(changed)


def _put(path: Path, text: str) -> bool:
    """Give a file this text, so that a power cut leaves the old or the new. Return False if it had it already."""
    if path.exists() and path.read_text() == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    Spool(str(path.parent)).swap(path.name, text.encode(), sync=True)
    return True


def _remove_drop_in(path: Path) -> bool:
    """Remove a drop-in, and its folder if that is then empty. Return whether it was there."""
    if not path.exists():
        return False
    path.unlink()
    with suppress(OSError):
        path.parent.rmdir()
    return True


def _close_gpus() -> None:
    from rota.engines.local.gpus.enforcement import Barrier  # here, since each start of the server waits for `refresh`

    Barrier(layout.HOME.resolve(), (layout.HOME / "enforced").read_text()).close()


if __name__ == "__main__":
    os.umask(0o022)
    if sys.argv[1] == "refresh":
        refresh(float(sys.argv[2]))
    else:
        _close_gpus()
