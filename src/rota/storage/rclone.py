"""The server's rclone, and what it must be told of a bucket."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from rota.model.buckets import Location, Provider
from rota.model.errors import Refused
from rota.supervisor.buckets.rclone import REMOTE

# A bucket is never made unasked, and a folder that is empty is still there for the next run.
_SETTINGS: Mapping[Provider, Mapping[str, str]] = {
    Provider.S3: {"type": "s3", "no_check_bucket": "true", "chunk_size": "16M"},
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
