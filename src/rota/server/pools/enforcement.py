"""`rota server enforce`: keeps the GPUs closed to plain logins, and tells people how to get one."""

import asyncio
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from rota.model.checks import Check, Health
from rota.model.errors import BadInput, Refused, quoted
from rota.model.people import Principal
from rota.node.spool import Spool
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_admin

_LOGINS = "user.slice"  # where systemd puts every session
_AGAIN_EVERY = 15  # the cgroup may be made after the server starts, and systemd resets a version 1 list at a reload
_HINT_FILE = Path("/etc/profile.d/rota-gpus.sh")
_HINT = """\
# Written by `rota server enforce on`, and removed by `off`.
case $- in *i*)
    [ -n "${ROTA_RUN_ID-}" ] || echo 'The GPUs are closed to plain logins. `rota shell --gpus 1` gives you one.' >&2
esac
"""


class Barrier(Protocol):
    """Denies one cgroup access to this machine's GPUs. A call may raise Refused or OSError."""

    def close(self) -> None: ...

    def open(self) -> None: ...

    def ways_round(self) -> Iterable[str]: ...


MakeBarrier = Callable[[Path, str], Barrier]


class Enforcement:
    """Closes and opens the GPUs to logins.

    The setting belongs to this machine, so it is kept in the server's folder and not in its database.
    """

    def __init__(self, home: Path, audit: Audit, make_barrier: MakeBarrier | None) -> None:
        self._home, self._mark, self._audit = home, home / "enforced", audit
        self._make_barrier = make_barrier

    async def switch(self, principal: Principal, on: bool, logins: str | None = None) -> None:
        require_admin(principal, "close or open the GPUs to logins")
        if os.geteuid() != 0:
            raise Refused("Only a server that runs as root can close the GPUs. `rota server install` makes one.")
        before = self._logins()
        logins = logins or before or _LOGINS
        if not re.fullmatch(r"\w[\w.@-]*(/\w[\w.@-]*)*", logins):
            raise BadInput(f"{quoted(logins)} is not a cgroup's name. Write it like user.slice.")
        if on and before not in (None, logins):
            raise Refused(f"The GPUs are closed to {before}. Run `rota server enforce off` first.")
        try:
            if on:
                self._close(logins)
            elif before:
                self._open(before)
        except OSError as error:
            raise Refused(f"The GPUs could not be {'closed' if on else 'opened'}: {error}.") from None
        await self._audit.record(principal, f"server enforce {'on' if on else 'off'}", logins, {})

    async def keep_up(self) -> None:
        """Close the GPUs again every few seconds, for as long as enforcement is on."""
        while True:
            if logins := self._logins():
                with suppress(Refused, OSError):  # `rota doctor` reports it
                    self._barrier(logins).close()
            await asyncio.sleep(_AGAIN_EVERY)

    async def checks(self) -> list[Check]:
        if not (logins := self._logins()):
            return []
        barrier = self._barrier(logins)
        try:
            barrier.close()
        except (Refused, OSError) as error:
            detail = f"The GPUs should be closed to logins, and are not. {' '.join(str(error).splitlines())}"
            return [Check("Logins", Health.ERROR, detail, "Fix that, or run `rota server enforce off`.")]
        ways = await asyncio.to_thread(lambda: "; ".join(barrier.ways_round()))
        return [Check("Logins", Health.OK, f"The GPUs are closed to {logins}. These can get round that: {ways}.")]

    def _close(self, logins: str) -> None:
        barrier = self._barrier(logins)
        barrier.close()
        try:
            Spool(str(self._home)).swap(self._mark.name, logins.encode(), sync=True)
        except OSError:
            barrier.open()
            raise
        with suppress(FileNotFoundError):  # a machine with no profile.d
            _HINT_FILE.write_text(_HINT)
            _HINT_FILE.chmod(0o644)

    def _open(self, logins: str) -> None:
        self._barrier(logins).open()
        _HINT_FILE.unlink(missing_ok=True)
        self._mark.unlink()

    def _barrier(self, logins: str) -> Barrier:
        if not self._make_barrier:
            raise Refused("This server has no GPUs of its own to close.")
        return self._make_barrier(self._home, logins)

    def _logins(self) -> str | None:
        """Return the cgroup to which the GPUs are closed, or None if enforcement is off."""
        try:
            return self._mark.read_text()
        except FileNotFoundError:
            return None
