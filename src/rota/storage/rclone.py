"""The server's rclone, and what it must be told of a bucket."""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from subprocess import PIPE

from rota.model.buckets import Location, Provider
from rota.model.checks import Check, Health
from rota.model.errors import Refused
from rota.supervisor.buckets.rclone import OLDEST, REMOTE, environment

# A bucket is never made unasked, and a folder that is empty is still there for the next run.
_SETTINGS: Mapping[Provider, Mapping[str, str]] = {
    Provider.S3: {"type": "s3", "no_check_bucket": "true", "chunk_size": "16M", "use_multipart_etag": "false"},
    Provider.GCS: {"type": "google cloud storage", "no_check_bucket": "true", "bucket_policy_only": "true"},
    Provider.AZURE: {"type": "azureblob", "no_check_container": "true", "chunk_size": "16M"},
}


class Rclone:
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
        needed = f"rclone {'.'.join(map(str, OLDEST))} or later"
        if not (found := self.find()):
            return Check("Buckets", Health.ERROR, "The server has no rclone.", f"Put {needed} in {self._folder}.")
        process = await asyncio.create_subprocess_exec(found, "version", stdout=PIPE, env=environment(found))
        version = re.search(rb"v(\d+)\.(\d+)", (await process.communicate())[0])
        if not version or tuple(map(int, version.groups())) < OLDEST:
            return Check("Buckets", Health.ERROR, f"{found} is too old.", f"Put {needed} in {self._folder}.")
        if shutil.which("fusermount3", path=environment(found)["PATH"]) and os.access("/dev/fuse", os.R_OK | os.W_OK):
            return Check("Buckets", Health.OK, f"On this machine they are mounted through FUSE, by {found}.")
        mend = "Install fuse3, and let the server open /dev/fuse."
        return Check("Buckets", Health.WARNING, "This machine has no FUSE, so they are copied in and out.", mend)


def configuration(location: Location, credentials: Mapping[str, str]) -> str:
    settings = {**_SETTINGS[location.provider], "directory_markers": "true", "env_auth": "false", **credentials}
    if location.endpoint:
        settings["endpoint"] = location.endpoint
    if location.provider is Provider.S3:
        settings["provider"] = "Other" if location.endpoint else "AWS"
        settings["region"] = location.region or "us-east-1"
    if location.provider is Provider.GCS and not credentials:
        settings["anonymous"] = "true"
    return "".join([f"[{REMOTE}]\n", *(f"{name} = {value}\n" for name, value in settings.items())])
