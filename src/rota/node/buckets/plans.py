"""The plan that tells a mounter what to do, and how the mounter and the server run rclone.

A plan has credentials in it, so it is kept apart from the spec.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from dataclasses import dataclass, field
from typing import IO, Any, Mapping

from rota.node.spool import Identity, Spool, load

PLAN = "buckets"  # in the spool
REMOTE = "store"  # the one section of a configuration
OLDEST = (1, 69)  # the first rclone that keeps symbolic links in a mount
# Without these, a silent store would hold up a start for ten minutes.
QUICK = ("--retries=1", "--low-level-retries=2", "--timeout=1m")
NOT_THERE = (3, 4)  # rclone's exit statuses for a missing folder and a missing file

_PASSED_ON = re.compile(r"(?i:(?:https?|no)_proxy)|SSL_CERT_(?:FILE|DIR)|PATH")


@dataclass(frozen=True)
class BucketSpec:
    name: str
    path: str  # from the provider's name for the bucket down
    configuration: str = field(repr=False)
    read_only: bool = False
    copied: bool = False


@dataclass(frozen=True)
class BucketPlan:
    folder: str  # never inside the spool, since whatever removed that would remove what is mounted in it
    orders: list[BucketSpec]  # the buckets
    programs: list[str]  # the first rclone that is there is used
    owner: Identity | None = None
    kept: bool = False  # it stays in the spool until the stage-out is done, so another mounter can resume
    spread: bool = False  # other nodes write in the same folder, and this one cannot see their open files
    keep_free: int = 0  # bytes of the folder's disk that copies and caches must leave

    @classmethod
    def read(cls, spool: Spool) -> BucketPlan | None:
        try:
            with open(spool.file(PLAN)) as file:
                return cls.load(json.load(file))
        except FileNotFoundError:
            return None

    @classmethod
    def load(cls, data: dict[str, Any]) -> BucketPlan:
        orders = [load(BucketSpec, each) for each in data["orders"]]
        return load(cls, {**data, "orders": orders, "owner": data["owner"] and load(Identity, data["owner"])})

    def place(self, number: int) -> str:
        """Return the folder where that bucket is mounted or copied, which is the source of the job's bind."""
        return f"{self.folder}/{number}"

    @property
    def private(self) -> str:
        return f"{self.folder}/cache"

    @property
    def writes(self) -> bool:
        return not all(bucket.read_only for bucket in self.orders)


def configuration(text: str, owner: int | None = None) -> IO[bytes]:
    """Return an rclone configuration as a file with no name, so that credentials are on no command line and in no
    environment.
    """
    file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)  # noqa: SIM115
    file.write(text.encode())
    if owner is not None:
        os.fchown(file.fileno(), owner, -1)
    return file


def remote(path: str, *, marked: bool = True) -> str:
    """Return rclone's name for a path in the store.

    Unless folders are `marked`, a prefix that has nothing under it is empty, and only a bucket can be missing.
    """
    return f"{REMOTE}{'' if marked else ',directory_markers=false'}:{path}"


def probe(path: str) -> list[str]:
    """Return rclone arguments that succeed if the store answers, has the bucket and takes the credentials.

    The bucket's size does not matter.
    """
    return ["lsf", *QUICK, remote(f"{path}/.rota-probe/", marked=False)]


def removal(operation: str, path: str) -> list[str]:
    """Return rclone arguments that `purge` a folder inside a bucket, or remove its empty folders with `rmdirs`.

    The commands of those names would leave its marker, or on S3 destroy a versioned bucket's history too.
    """
    above, _, name = path.rstrip("/").rpartition("/")
    target = f"fs={remote(f'{above}/')}", f"remote={name}"
    return ["rc", "--loopback", "--disable=Purge", *QUICK, f"operations/{operation}", *target]


def checks(configuration: str) -> list[str]:
    """Return the checksum options for a store.

    rclone takes an ETag for an MD5, which in an encrypted bucket it is not. S3 itself checks what it is sent.
    """
    return ["--ignore-checksum"] if "\ntype = s3\n" in configuration else []


def count_encrypted(dumped_headers: bytes) -> int:
    """Count the answers, in a log of `--dump=headers`, about objects whose ETag is no MD5 since S3 encrypts them."""
    return len(re.findall(rb"(?im)^X-Amz-Server-Side-Encryption: aws:kms", dumped_headers))


def command(program: str, config: IO[bytes], *words: str) -> list[str]:
    """Return rclone's command line. Its process must inherit the descriptor of `config`."""
    return [program, f"--config=/proc/self/fd/{config.fileno()}", "--contimeout=10s", *words]


def environment(program: str, own: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return rclone's environment, which has nothing that could give it the machine's own cloud identity."""
    kept = {name: value for name, value in own.items() if _PASSED_ON.fullmatch(name)}
    path = f"{os.path.dirname(program)}:{kept.get('PATH', '')}".rstrip(":")  # for fusermount3
    return {**kept, "PATH": f"{path}:/usr/bin:/bin", "HOME": "/nonexistent", "AWS_EC2_METADATA_DISABLED": "true"}


def complaint(log: bytes) -> str:
    """Return the gist of the last error in rclone's log. A URL loses its query, which may be a signature."""
    lines = log.decode(errors="replace").strip().splitlines() or ["rclone gave no reason"]
    line = next((each for each in reversed(lines) if re.search("ERROR|CRITICAL|Failed", each)), lines[-1])
    line = re.sub(r"^[\d/]+ [\d:]+ (?:[A-Z]+ *: )?", "", re.sub(r"(://[^\s?\"]*)\?[^\s\"]*", r"\1", line))
    gist = re.search(r"(?<=api error ).*|dial tcp.*|tls: .*|NoSuchBucket.*", line)
    return (gist[0] if gist else line).strip().rstrip(".:")[:300]
