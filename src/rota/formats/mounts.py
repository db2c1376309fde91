"""Reads --mount, --volume and --bucket."""

from collections.abc import Sequence
from functools import partial

from rota.formats.fields import read_field
from rota.model.mounts import Mount, MountKind, distinct


def read_mounts(paths: Sequence[str], volumes: Sequence[str], buckets: Sequence[str]) -> tuple[Mount, ...]:
    given = (
        ("--mount", MountKind.PATH, paths),
        ("--volume", MountKind.VOLUME, volumes),
        ("--bucket", MountKind.BUCKET, buckets),
    )
    read = (read_field(flag, partial(Mount.parse, kind), text) for flag, kind, texts in given for text in texts)
    return distinct(filter(None, read))
