"""The guard's process: `python -m rota.storage.guard HOME FOLDER...`.

The server writes to its stdin and reads its stdout. Once the server has gone, it stays until no attempt is left, or
another guard has taken over.
"""

import json
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from rota.node.isolation.cgroups import SUPERVISORS_CGROUP, Cgroup
from rota.storage.guard.attempts import Attempt
from rota.storage.guard.messages import STATE, Started, State
from rota.storage.guard.watch import Watch

_STATE_SIZE = 65536  # it is overwritten in place, which needs no free space


class Guard:
    """The guard's main loop, which reads the server's messages, polls the disks and publishes its state."""

    def __init__(self, home: str, folders: list[str]) -> None:
        self._home, self._state_file = home, Path(home, STATE)
        earlier = self._saved() or State()
        for attempt in earlier.paused.keys() - earlier.stopping.keys():  # that guard died during a search
            Attempt(home, Started(attempt, 0, 0, [], [])).resume_all_but(set(earlier.paused[attempt]))
        self._watch = Watch(folders, earlier, self._save)
        self._published: State | None = None
        self._received = b""
        self._has_server = True
        self._left_servers_cgroup = self._terminated = False
        signal.signal(signal.SIGTERM, self._terminate)

    def run(self) -> None:
        self._publish()
        while not self._terminated and (self._has_server or self._is_needed()):
            if select.select([0] if self._has_server else [], [], [], self._watch.seconds_to_next_poll)[0]:
                self._receive()
            try:
                self._watch.poll()
            except OSError:
                traceback.print_exc()
            self._publish()
            self._leave_servers_cgroup()
        self._watch.finish()
        if not self._is_superseded():
            self._publish()
            if not self._watch.state.bans:
                self._state_file.unlink(missing_ok=True)

    def _terminate(self, *_: object) -> None:
        self._terminated = True

    def _receive(self) -> None:
        data = os.read(0, 1 << 20)
        self._has_server = bool(data)
        *lines, self._received = (self._received + data).split(b"\n")
        for message in map(json.loads, lines):
            if isinstance(message, str):
                self._watch.end(message)
            else:
                self._watch.add(Attempt(self._home, Started(*message)))

    def _is_needed(self) -> bool:
        return not self._is_superseded() and any(each.may_be_running() for each in self._watch.live.values())

    def _is_superseded(self) -> bool:
        return (saved := self._saved()) is not None and saved.pid != os.getpid()

    def _saved(self) -> State | None:
        try:
            return State.decode(self._state_file.read_bytes())
        except (OSError, ValueError):
            return None

    def _save(self, state: State) -> None:
        """Write the state for the next guard. Unlike `_publish`, this never waits for the server."""
        self._published = None
        if self._has_server or not self._is_superseded():
            with suppress(OSError), open(os.open(self._state_file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(state.encode().ljust(_STATE_SIZE))
                file.truncate()

    def _publish(self) -> None:
        if (state := self._watch.state) == self._published:
            return
        self._save(state)
        with suppress(OSError), open(1, "wb", closefd=False) as server:
            server.write(state.encode())
        self._published = state

    def _leave_servers_cgroup(self) -> None:
        """Join the supervisors, since a service manager ends all that is in the server's cgroup along with it."""
        if self._left_servers_cgroup or not self._watch.live:
            return
        with suppress(OSError, ValueError, KeyError, TypeError):  # the spool may be unfinished or damaged
            attempt = next(reversed(self._watch.live.values()))
            cgroup = Cgroup(attempt.spool.spec().cgroups, SUPERVISORS_CGROUP)
            self._left_servers_cgroup = True
            cgroup.create()
            cgroup.enter()


if __name__ == "__main__":
    with suppress(PermissionError):
        os.nice(-10)  # a busy machine must not make it late
    Guard(sys.argv[1], sys.argv[2:]).run()
