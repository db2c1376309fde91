"""Names for `rota doctor` the files and containers that no record accounts for, such as those a restore left."""

import asyncio
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from rota.control.attachments import Attachments
from rota.control.pools import Pools
from rota.engines.protocol import Rejected, RunsContainers, Unreachable
from rota.model.checks import Check, Health
from rota.model.words import counted, listed
from rota.store.store import Store
from rota.store.tables import runs

_MARKER = "forgotten"  # the name of the run by which a restore reserves ids
_BY_RUN = ("outputs/*", "shipped/*", "artifacts/[!c]*/*", "artifacts/copies/*/*", "logs/*/*")
_MOST_NAMED = 10


async def unrecorded_checks(home: Path, store: Store, attachments: Attachments, pools: Pools) -> list[Check]:
    """Return a warning for each volume that has no record, and one for all the files of forgotten runs."""
    folders = await asyncio.to_thread(lambda: sorted(home.glob("volumes/*/")))
    recorded = {volume.id for volume in attachments.saved.values()}
    checks = [_volume_check(path) for path in folders if path.name not in recorded]
    if not (forgotten := await asyncio.to_thread(_forgotten_ids, store)):
        return checks
    if paths := await asyncio.to_thread(_files_of, home, forgotten):
        detail = f"A restore forgot the runs that left {counted(len(paths), 'folder')} in {home}: "
        mend = "Give their owners what they need, and remove the rest. An `archive` in outputs/ is a tar.gz."
        checks.append(Check("Restore", Health.WARNING, f"{detail}{listed(paths, _MOST_NAMED)}.", mend))
    for engine in (state.engine for state in pools):
        if isinstance(engine, RunsContainers) and engine.abilities.images:
            with suppress(Unreachable, Rejected):
                if kept := [str(run) for run in await engine.kept() if any(run in ids for ids in forgotten)]:
                    detail = f"A restore forgot these runs, whose containers are kept: {listed(kept, _MOST_NAMED)}."
                    mend = "Each one's name ends in its run's id. Use `cp`, and then `rm`, of podman or docker."
                    checks.append(Check("Restored containers", Health.WARNING, detail, mend))
    return checks


def _volume_check(folder: Path) -> Check:
    image = folder / "image"
    source = f"`mount -o loop,ro {image} /mnt` shows its files" if image.exists() else f"Its files are in {folder}/data"
    mend = f"{source}. Copy them into a new volume, and then remove {folder}."
    return Check(f"Volume {folder.name}", Health.WARNING, "It is on disk, and no record lists it.", mend)


def _forgotten_ids(store: Store) -> list[range]:
    """Return the ids from after the last run that each restore knew, up to its marker."""
    markers = select(runs.c.id).where(runs.c.name == _MARKER, runs.c.document.contains('"user":"(rota)"'))
    with store.database.reading() as connection:
        ranges = []
        for marker in connection.scalars(markers).all():
            known = connection.scalar(select(runs.c.id).where(runs.c.id < marker).order_by(runs.c.id.desc()).limit(1))
            ranges.append(range((known or 0) + 1, marker + 1))
        return ranges


def _files_of(home: Path, forgotten: list[range]) -> list[str]:
    named = ((path, path.name.partition(".")[0]) for pattern in _BY_RUN for path in sorted(home.glob(pattern)))
    return [
        str(path.relative_to(home))
        for path, run in named
        if run.isdecimal() and any(int(run) in ids for ids in forgotten)
    ]
