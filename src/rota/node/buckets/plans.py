"""How rclone is run, by a supervisor and by the server.

What a carrier is to do. It has credentials in it, so it is kept apart from the spec.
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
    orders: list[BucketSpec]
    programs: list[str]  # the first rclone that is there is used
    owner: Identity | None = None
    kept: bool = False  # in the spool until all is drained, for another carrier to go on from
    spread: bool = False  # other nodes write in the same folder, out of this one's sight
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
        """Where the job's bind finds that order's bucket."""
        return f"{self.folder}/{number}"

    @property
    def private(self) -> str:
        return f"{self.folder}/cache"

    @property
    def writes(self) -> bool:
        return not all(order.read_only for order in self.orders)


REMOTE = "store"  # the one section of a configuration
OLDEST = (1, 69)  # the first that keeps symbolic links in a mount
QUICK = ("--retries=1", "--low-level-retries=2", "--timeout=1m")  # or a silent store would hold a start for ten
NOT_THERE = (3, 4)  # its exit statuses for a folder and a file

_PASSED_ON = re.compile(r"(?i:(?:https?|no)_proxy)|SSL_CERT_(?:FILE|DIR)|PATH")


def configuration(text: str, owner: int | None = None) -> IO[bytes]:
    """A file with no name, so that credentials are on no command line and in no environment."""
    file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)  # noqa: SIM115
    file.write(text.encode())
    if owner is not None:
        os.fchown(file.fileno(), owner, -1)
    return file


def remote(path: str, *, marked: bool = True) -> str:
    """Unless folders are `marked`, a prefix that has nothing under it is empty, and only a bucket can be missing."""
    return f"{REMOTE}{'' if marked else ',directory_markers=false'}:{path}"


def probe(path: str) -> list[str]:
    """Words that succeed if the store answers, has the bucket and takes the credentials, however much it holds."""
    return ["lsf", *QUICK, remote(f"{path}/.rota-probe/", marked=False)]


def removal(operation: str, path: str) -> list[str]:
    """Words that `purge` a folder inside a bucket, or take its empty folders with `rmdirs`.

    The commands of those names would leave its marker, or on S3 destroy a versioned bucket's history too.
    """
    above, _, name = path.rstrip("/").rpartition("/")
    target = f"fs={remote(f'{above}/')}", f"remote={name}"
    return ["rc", "--loopback", "--disable=Purge", *QUICK, f"operations/{operation}", *target]


def checks(configuration: str) -> list[str]:
    """rclone takes an ETag for an MD5, which in an encrypted bucket it is not. S3 itself checks what it is sent."""
    return ["--ignore-checksum"] if "\ntype = s3\n" in configuration else []


def count_encrypted(dumped_headers: bytes) -> int:
    """Count the answers, in a log of `--dump=headers`, about objects whose ETag is no MD5 since S3 encrypts them."""
    return len(re.findall(rb"(?im)^X-Amz-Server-Side-Encryption: aws:kms", dumped_headers))


def command(program: str, config: IO[bytes], *words: str) -> list[str]:
    """Its process must be passed the file."""
    return [program, f"--config=/proc/self/fd/{config.fileno()}", "--contimeout=10s", *words]


def environment(program: str, own: Mapping[str, str] = os.environ) -> dict[str, str]:
    """With nothing that could lend it the machine's own identity at a cloud."""
    kept = {name: value for name, value in own.items() if _PASSED_ON.fullmatch(name)}
    path = f"{os.path.dirname(program)}:{kept.get('PATH', '')}".rstrip(":")  # for fusermount3
    return {**kept, "PATH": f"{path}:/usr/bin:/bin", "HOME": "/nonexistent", "AWS_EC2_METADATA_DISABLED": "true"}


def complaint(log: bytes) -> str:
    """The gist of its last error. A URL loses its query, which may be a signature."""
    lines = log.decode(errors="replace").strip().splitlines() or ["rclone gave no reason"]
    line = next((each for each in reversed(lines) if re.search("ERROR|CRITICAL|Failed", each)), lines[-1])
    line = re.sub(r"^[\d/]+ [\d:]+ (?:[A-Z]+ *: )?", "", re.sub(r"(://[^\s?\"]*)\?[^\s\"]*", r"\1", line))
    gist = re.search(r"(?<=api error ).*|dial tcp.*|tls: .*|NoSuchBucket.*", line)
    return (gist[0] if gist else line).strip().rstrip(".:")[:300]
