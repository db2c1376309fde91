"""The folder where damaged records and stray files are set aside. `rota doctor` names what is in it."""

import logging
import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from urllib.parse import quote

from rota.model.checks import Check, Health
from rota.model.words import listed

log = logging.getLogger(__name__)

FOLDER = "quarantine"
_LONGEST_NAME = 200


def move(home: Path, path: Path, name: str) -> None:
    """Move a file or folder into quarantine, under a name that says what it was. Raises OSError."""
    shutil.move(path, target := _new_path(home, name))
    log.warning("%s was set aside as %s", path, target)


def write(home: Path, name: str, data: bytes) -> None:
    """Keep a copy of damaged data in quarantine. Raises OSError."""
    target = _new_path(home, name)
    try:
        with target.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        target.unlink(missing_ok=True)
        raise
    log.warning("Damaged data was set aside as %s", target)


def checks(home: Path) -> Iterator[Check]:
    """Yield a warning for as long as the folder has anything in it."""
    if (folder := home / FOLDER).is_dir() and (names := sorted(os.listdir(folder))):
        detail = f"These were damaged or unknown, and are set aside in {folder}: {listed(names, 20)}."
        yield Check("Quarantine", Health.WARNING, detail, "Set anew what is still needed, and then remove the files.")


def _new_path(home: Path, name: str) -> Path:
    (folder := home / FOLDER).mkdir(mode=0o700, exist_ok=True)
    name = quote(os.fsencode(name), safe="@")[:_LONGEST_NAME]
    paths = (folder / (f"{name}.{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))
