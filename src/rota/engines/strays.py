"""Lists the attempts in an engine's folder, and sets aside whatever else is there."""

import logging
import re
from pathlib import Path

from rota.model.runs import AttemptId
from rota.storage import quarantine

log = logging.getLogger(__name__)


def attempt_folders(home: Path, parent: Path) -> dict[AttemptId, Path]:
    """Return the folders in `parent` that are named for an attempt. Any other entry goes to quarantine."""
    found = {}
    for path in sorted(parent.iterdir()):
        if (name := re.fullmatch(r"([1-9][0-9]{0,17})\.([1-9][0-9]{0,8})", path.name)) and path.is_dir():
            found[AttemptId(int(name[1]), int(name[2]))] = path
        else:
            set_aside(home, path)
    return found


def set_aside(home: Path, path: Path) -> None:
    """Move a file or folder to quarantine, named for its place in the server's folder. A failure is only logged."""
    try:
        quarantine.move(home, path, "-".join(path.relative_to(home).parts))
    except OSError as error:
        log.error("%s cannot be set aside: %s", path, error.strerror)
