"""Lists, reads and writes a bucket from the server, as streams. Each call runs rclone once."""

import asyncio
import hashlib
import json
import os
import re
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from datetime import datetime
from pathlib import Path
from subprocess import PIPE
from typing import Any

from rota.model.checks import Check, Health
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, Unavailable, quoted
from rota.model.storage.buckets import Bucket, Location, Provider, inner_path
from rota.model.storage.files import Entry
from rota.node.buckets import plans
from rota.node.buckets.plans import OLDEST, REMOTE, environment
from rota.server.core.programs import CHUNK, Streams, feed, running

# With these settings rclone never creates a bucket.
_SETTINGS: Mapping[Provider, Mapping[str, str]] = {
    Provider.S3: {"type": "s3", "no_check_bucket": "true", "chunk_size": "16M", "use_multipart_etag": "false"},
    Provider.GCS: {"type": "google cloud storage", "no_check_bucket": "true", "bucket_policy_only": "true"},
    Provider.AZURE: {"type": "azureblob", "no_check_container": "true", "chunk_size": "16M"},
}
_VERIFY_TIMEOUT = 20
_LISTING = ("--no-mimetype", "--use-server-modtime")  # either would cost a request for each object


class Rclone:
    """Finds the server's rclone program, in its bin/ folder or on the PATH."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "bin"

    def find(self) -> str | None:
        found = shutil.which("rclone", path=f"{self._folder}:{os.environ.get('PATH', os.defpath)}")
        return found and os.path.realpath(found)

    @property
    def program(self) -> str:
        if found := self.find():
            return found
        raise Refused(f"Buckets need rclone, and the server has none.\nPut it on its PATH, or in {self._folder}.")

    async def check(self) -> Check:
        """Report whether rclone is new enough, and whether this machine can mount through FUSE."""
        needed = f"rclone {'.'.join(map(str, OLDEST))} or later"
        if not (found := self.find()):
            return Check("Buckets", Health.ERROR, "The server has no rclone.", f"Put {needed} in {self._folder}.")
        process = await asyncio.create_subprocess_exec(found, "version", stdout=PIPE, env=environment(found))
        version = re.search(rb"v(\d+)\.(\d+)", (await process.communicate())[0])
        if not version or tuple(map(int, version.groups())) < OLDEST:
            return Check("Buckets", Health.ERROR, f"{found} is too old.", f"Put {needed} in {self._folder}.")
        if shutil.which("fusermount3", path=environment(found)["PATH"]) and os.access("/dev/fuse", os.R_OK | os.W_OK):
            return Check("Buckets", Health.OK, f"On this machine they are mounted through FUSE, by {found}.")
        hint = "Install fuse3, and let the server open /dev/fuse."
        return Check("Buckets", Health.WARNING, "This machine has no FUSE, so they are copied in and out.", hint)


def configuration(location: Location, credentials: Mapping[str, str]) -> str:
    """Return the text of an rclone configuration file for a bucket."""
    # Directory markers keep an empty folder for the next run.
    settings = {**_SETTINGS[location.provider], "directory_markers": "true", "env_auth": "false", **credentials}
    if location.endpoint:
        settings["endpoint"] = location.endpoint
    if location.provider is Provider.S3:
        settings["provider"] = "Other" if location.endpoint else "AWS"
        settings["region"] = location.region or "us-east-1"
    if location.provider is Provider.GCS and not credentials:
        settings["anonymous"] = "true"
    return "".join([f"[{REMOTE}]\n", *(f"{name} = {value}\n" for name, value in settings.items())])


class Objects:
    """A bucket as a FileStore. Every path is relative to the folder `inner`."""

    def __init__(self, program: Rclone, bucket: Bucket, credentials: Mapping[str, str], inner: str = "") -> None:
        self._rclone, self._bucket, self._inner = program, bucket, inner
        self._configuration = configuration(bucket.location, credentials)
        self.read_only = bucket.read_only

    async def verify(self) -> None:
        """Raise unless the store answers, has the bucket and accepts the credentials."""
        try:
            async with asyncio.timeout(_VERIFY_TIMEOUT), self._start("", plans.probe(self._path(""))):
                pass
        except TimeoutError:
            store = self._bucket.location.endpoint or self._bucket.location.url
            raise Unavailable(f"The store at {store} gave no answer in {_VERIFY_TIMEOUT} seconds.") from None

    async def entries(self, path: str, recursive: bool) -> AsyncGenerator[Entry, None]:
        if (found := await self.stat(path)).size is not None:
            yield found
            return
        async with aclosing(self._listing(path, recursive)) as entries:
            async for entry in entries:
                yield entry

    async def stat(self, path: str) -> Entry:
        if not inner_path(path):
            return Entry("", None)
        async with self._run(path, "lsjson", "--stat", *_LISTING, *plans.QUICK) as streams:
            answer = await streams.output.read()
        return _entry(json.loads(answer) | {"Path": ""})

    async def read(self, path: str) -> AsyncGenerator[bytes, None]:
        """Yield a file's bytes. The last chunk is held back until the whole file matches the store's checksum."""
        expected, digest, held = await self._md5(path), hashlib.md5(usedforsecurity=False), b""
        # Given a folder, cat would join all that is in it.
        folder, _, name = inner_path(path).rpartition("/")
        async with self._run(folder, "cat", "--files-from-raw=-", "--no-traverse") as streams:
            streams.input.write(f"{name}\n".encode())
            streams.input.close()
            while data := await streams.output.read(CHUNK):
                await asyncio.to_thread(digest.update, data)
                if held:
                    yield held
                held = data
        if expected not in ("", digest.hexdigest()):
            raise Unavailable(f"{quoted(path)} changed, or was damaged, on its way from the store. Copy it again.")
        yield held

    async def write(self, path: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        self._require_writable(path)
        async with self._run(path, "rcat", f"--size={size}", "--retries=1") as streams:
            await feed(streams, chunks)

    async def make_folder(self, path: str) -> None:
        self._require_writable(path)
        async with self._run(path, "mkdir", *plans.QUICK):
            pass

    async def remove(self, path: str, recursive: bool) -> None:
        self._require_writable(path)
        if (await self.stat(path)).size is not None:
            async with self._run(path, "deletefile", *plans.QUICK):
                pass
        elif recursive:
            await self._remove_folder(path)
        else:
            raise BadInput(f"{quoted(path)} is a folder. Add --recursive to remove it with all that is in it.")

    async def _md5(self, path: str) -> str:
        """Return a file's MD5, or an empty string if the store has none."""
        words = "lsjson", "--stat", "--hash-type=md5", "--dump=headers", "--log-file=/dev/stdout", *_LISTING
        async with self._run(path, *words, *plans.QUICK) as streams:
            answer = await streams.output.read()
        found = re.search(rb'"md5": ?"([0-9a-f]{32})"', answer)
        return found[1].decode() if found and not plans.count_encrypted(answer) else ""

    async def _remove_folder(self, path: str) -> None:
        try:
            async with self._start(path, plans.removal("purge", self._path(path))):
                pass
        except (NotFound, Unavailable):  # rclone also fails over a folder that had no marker, and so is gone already
            if await self._has(path):
                raise

    async def _has(self, path: str) -> bool:
        try:
            await self.stat(path)
        except NotFound:
            return False
        return True

    async def _listing(self, path: str, recursive: bool) -> AsyncGenerator[Entry, None]:
        words = ["lsjson", *_LISTING, *plans.QUICK]
        if recursive:
            words.append("--recursive")
        async with self._start(path, [*words, plans.remote(self._path(path), marked=False)]) as streams:
            async for line in streams.output:
                if line.startswith(b"{"):
                    yield _entry(json.loads(line.rstrip(b",\n")))

    def _require_writable(self, path: str) -> None:
        if self.read_only:
            raise NotAllowed(f"Bucket {self._bucket.name} is only for reading.")
        if not inner_path(path):
            raise BadInput("That is the top of the store. Name something in it.")

    def _missing(self, path: str) -> NotFound:
        where = quoted(inner_path(path)) if inner_path(path) else self._bucket.location.url
        return NotFound(f"There is no {where} in the store of bucket {self._bucket.name}.")

    def _path(self, path: str) -> str:
        return self._bucket.location.path(f"{self._inner}/{inner_path(path)}")

    def _run(self, path: str, *words: str) -> AbstractAsyncContextManager[Streams]:
        return self._start(path, [*words, plans.remote(self._path(path))])

    def _start(self, path: str, words: list[str]) -> AbstractAsyncContextManager[Streams]:
        async def start(**streams: Any) -> asyncio.subprocess.Process:
            program = self._rclone.program
            with plans.configuration(self._configuration) as config:
                command = plans.command(program, config, *plans.checks(self._configuration), *words)
                return await asyncio.create_subprocess_exec(
                    *command, env=plans.environment(program), pass_fds=[config.fileno()], **streams
                )

        def failure(status: int, log: bytes) -> RotaError:
            if status in plans.NOT_THERE:
                return self._missing(path)
            return Unavailable(f"Bucket {self._bucket.name} failed: {plans.complaint(log)}.")

        return running(start, failure)


def _entry(item: Mapping[str, Any]) -> Entry:
    if item["IsDir"]:
        return Entry(item["Path"], None)
    return Entry(item["Path"], item["Size"], datetime.fromisoformat(item["ModTime"]).timestamp())
