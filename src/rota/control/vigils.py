"""Carries each attempt's idle clock over a restart of the server."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from rota.model.runs import Attempt
from rota.policy.idleness import Vigil

_FORM = TypeAdapter(dict[str, Vigil])  # by attempt
_SAVE_EVERY = 10


class SavedVigils:
    """A file beside the database. To lose it, or its last seconds, only starts some clocks again."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved_at = path, 0.0
        self._unclaimed: dict[str, Vigil] = {}
        with suppress(OSError, ValueError):
            self._unclaimed = _FORM.validate_json(path.read_bytes())

    def take(self, attempt: Attempt) -> Vigil | None:
        """As an earlier server left it."""
        vigil = self._unclaimed.pop(str(attempt.id), None)
        # One from before the attempt is of another run, which had the same id in an earlier database.
        return vigil if vigil and vigil.active_at > attempt.admitted_at else None

    def save(self, vigils: Callable[[], Mapping[str, Vigil]], window: float) -> None:
        """Unless that was done a moment ago."""
        if abs(time.time() - self._saved_at) >= min(window, _SAVE_EVERY):
            self._saved_at = time.time()
            with suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                (draft := self._path.with_suffix(".new")).write_bytes(_FORM.dump_json(dict(vigils())))
                draft.replace(self._path)
