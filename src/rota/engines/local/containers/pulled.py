"""Records which of the daemon's images were pulled with a login, since the daemon would give them to anyone."""

import hashlib
import os
import tempfile
from pathlib import Path

from rota.node.folders import sync_to_disk


class PulledWithLogin:
    """A folder with an empty file for each such image, and for each pull that may be making one.

    A pull's file stands for its whole repository. It stays if the server never sees the pull end.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, repository: str, image_id: str) -> bool:
        return self._file(repository, image_id).exists() or any(self._folder.glob(f"{_digest(repository)}.pull-*"))

    def begin_pull(self, repository: str) -> Path:
        """Record a pull that is about to begin. Return its file, to be removed once its image has been added."""
        self._folder.mkdir(0o700, exist_ok=True)
        fd, path = tempfile.mkstemp(prefix=f"{_digest(repository)}.pull-", dir=self._folder)
        os.close(fd)
        sync_to_disk(self._folder)
        return Path(path)

    def add(self, repository: str, image_id: str) -> None:
        self._file(repository, image_id).touch()
        sync_to_disk(self._folder)

    def _file(self, repository: str, image_id: str) -> Path:
        return self._folder / f"{_digest(repository)}.{_digest(image_id)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
