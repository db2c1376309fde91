"""The calls that a build makes to Podman or Docker. They are made here so that a build needs no server."""

from __future__ import annotations

import http.client
import io
import json
import os
import shutil
import socket
import tarfile
from contextlib import closing, contextmanager
from typing import IO, Any, Iterator, Sequence

from rota.node.builds.buildah import BuildFailed

_CHUNK = 1 << 20


class Daemon:
    def __init__(self, path: str) -> None:
        self._path = path

    def export(self, image: str, archive: IO[bytes]) -> None:
        with self._call("GET", f"/images/{image}/get") as answer:
            shutil.copyfileobj(answer, archive, _CHUNK)

    def layers_shared(self, image: str, digests: Sequence[str]) -> int:
        """Return how many of the first layers the daemon has already, as the first of `image`."""
        try:
            with self._call("GET", f"/images/{image}/json") as answer:
                found = json.load(answer)
        except BuildFailed:  # it has been removed
            return 0
        if not (found.get("GraphDriver") or {}).get("Data"):  # containerd's store would keep a stand-in for good
            return 0
        theirs = [each.rpartition(":")[2] for each in found["RootFS"].get("Layers") or ()]
        return next((at for at, pair in enumerate(zip(digests, theirs)) if len(set(pair)) > 1), len(theirs))

    def load(self, tag: str, config: dict[str, Any], layers: Sequence[IO[bytes]]) -> None:
        """Load an image. The archive is written here, since one of the owner's could name any image, and replace it."""
        files = {f"{at}.tar": layer for at, layer in enumerate(layers)}
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": list(files)}]
        texts = {"manifest.json": manifest, "config.json": config}
        archive = _archive({**{name: io.BytesIO(json.dumps(text).encode()) for name, text in texts.items()}, **files})
        with self._call("POST", "/images/load?quiet=1", archive) as answer:
            for news in map(json.loads, filter(bytes.strip, answer)):
                if words := (news.get("errorDetail") or {}).get("message") or news.get("error"):
                    raise BuildFailed(words)

    @contextmanager
    def _call(self, method: str, path: str, body: Iterator[bytes] | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("daemon")) as connection:
            try:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(self._path)
                connection.request(method, path, body, {"Content-Type": "application/x-tar"})
                if (answer := connection.getresponse()).status != 200:
                    raise BuildFailed(f"The daemon says: {answer.read(1000).decode(errors='replace').strip()}")
                yield answer
            except (ConnectionError, FileNotFoundError, http.client.HTTPException) as error:
                raise BuildFailed(f"The daemon at {self._path} does not answer ({error}).") from None


def _archive(files: dict[str, IO[bytes]]) -> Iterator[bytes]:
    """Yield a tar archive of open files, piece by piece."""
    for name, file in files.items():
        entry = tarfile.TarInfo(name)
        entry.size = left = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield entry.tobuf()
        while left:
            if not (data := file.read(min(left, _CHUNK))):
                raise BuildFailed("A layer changed while it was read.")
            left -= len(data)
            yield data
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
