"""Prepares a build for its supervisor, and keeps each person's build cache. node/builds/ carries the build out.

builds/PERSON.UID.GID.FIRST_ID/        a cache, whose files belong to its owner and to the ids from FIRST_ID
builds/PERSON.UID.GID.FIRST_ID/home    Buildah's home folder
builds/PERSON.UID.GID.FIRST_ID/lock    held by the build that is using it
builds/PERSON.UID.GID.FIRST_ID/made    as old as the cache
"""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rota.engines.local.containers.daemon import Daemon, release_of
from rota.engines.local.containers.images import PRIVATE, Images
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.model.checks import Check, Health
from rota.model.people import Account
from rota.node.spool import BUILD_IDS, BuildPlan
from rota.storage import shared_folders
from rota.storage.removals import remove

# Above the ids that SSSD gives to directory users, and below those of systemd's and FreeIPA's containers.
_FIRST_IDS = range(0x7740_0000, 0x7FFE_0000, BUILD_IDS)
_DAY = 86400
# Buildah never drops a step from its cache, so even one that is in use is begun anew now and then.
_UNUSED_FOR, _OLDEST = 7 * _DAY, 30 * _DAY
_OLDEST_BUILDAH, _WITH_HERE_DOCUMENTS = (1, 27), (1, 33)
_MISSING = "Images cannot be built, because the server's machine lacks Buildah."
_TO_INSTALL = "An admin can install the package buildah, as `sudo rota server prepare` does."
_TO_UPGRADE = "Put a later buildah, such as conda-forge's, in /usr/local/bin."
_MOST_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")


def require_buildah() -> str:
    """Return Buildah's path. Raises Rejected if it is not installed."""
    if not (program := shutil.which("buildah")):
        raise Rejected(f"{_MISSING} {_TO_INSTALL}")
    return program


class Builder:
    def __init__(self, home: Path, daemon: Daemon, images: Images) -> None:
        self._caches, self._daemon, self._images = home / "builds", daemon, images

    async def prepare(self, launch: Launch) -> tuple[Launch, BuildPlan]:
        """Pull a build's base images. Return its launch, with Buildah as its script's interpreter, and its plan."""
        wanted, build = launch.request.build, launch.build
        assert wanted
        assert build
        assert launch.script
        options = [*(f"--build-arg={each}" for each in wanted.arguments), *(["--no-cache"] if wanted.afresh else [])]
        script = replace(launch.script, interpreter=(require_buildah(), "build", *options, "--file"))
        if not self._daemon.socket:
            raise Unreachable("neither Podman nor Docker is running")
        bases = {
            name: (await self._images.inspect(known_as, launch.logins))["Id"] for name, known_as in build.bases.items()
        }
        try:
            cache = self._cache_of(build.person, launch.account)
        except OSError as error:
            raise Unreachable(f"its cache could not be made: {error.strerror}") from error
        plan = BuildPlan(
            socket=self._daemon.socket,
            tag=self._images.tagged(wanted.built),
            labels={PRIVATE: wanted.built},
            cache=str(cache),
            first_id=_first_id(cache),
            bases=bases,
            relatives=[*bases.values(), *([self._images.tagged(build.previous)] if build.previous else [])],
        )
        return replace(launch, script=script), plan

    async def prune(self, busy: Collection[int], cleared: Collection[int]) -> None:
        """Remove the caches that are old, and those of the people in `cleared`. Those in `busy` keep theirs."""
        for cache in list(self._caches.glob("[0-9]*")):
            person = int(cache.name.partition(".")[0])
            if person not in busy and (person in cleared or _is_old(cache)):
                cache.rename(self._caches / f"gone.{os.urandom(8).hex()}")
        for folder in list(self._caches.glob("gone.*")):
            if os.geteuid() and (program := shutil.which("buildah")):  # some files belong to its subordinate ids
                await _output(program, "unshare", "rm", "-rf", str(folder))
            await remove(folder)

    async def check(self) -> Check:
        if not (program := shutil.which("buildah")):
            return Check("Builds", Health.WARNING, _MISSING, _TO_INSTALL)
        version = re.search(r"\d+\.\d+\S*", await _output(program, "--version"))
        if not version or release_of(version[0]) < _OLDEST_BUILDAH:
            return Check("Builds", Health.WARNING, f"{program} is older than 1.27, or does not run.", _TO_UPGRADE)
        if not _has_user_namespaces():
            fix = "Run `sysctl -w user.max_user_namespaces=15000`, and keep that setting in /etc/sysctl.d."
            return Check("Builds", Health.WARNING, "Images cannot be built, because user namespaces are off.", fix)
        found = f"Everyone can build, without root's rights, with Buildah {version[0]}."
        if release_of(version[0]) < _WITH_HERE_DOCUMENTS:
            return Check("Builds", Health.OK, f"{found} Here-documents in a Dockerfile need 1.33.", _TO_UPGRADE)
        return Check("Builds", Health.OK, found)

    def _cache_of(self, person: int, account: Account) -> Path:
        """Return a person's cache. A new one gets ids that no other has, so that no build can signal another's."""
        shared_folders.make_traversable(self._caches)
        name = f"{person}.{account.uid}.{account.gid}"
        cache = next(self._caches.glob(f"{name}.*"), None) or self._caches / f"{name}.{self._free_ids()}"
        shared_folders.make_traversable(cache)
        if not (cache / "made").exists():
            (cache / "home").mkdir(0o700, exist_ok=True)
            if os.geteuid() == 0:
                os.chown(cache / "home", account.uid, account.gid)
            (cache / "made").touch(0o600)
        (cache / "lock").touch(0o600)
        return cache

    def _free_ids(self) -> int:
        taken, given = set(map(_first_id, self._caches.glob("[0-9]*"))), list(_subordinate_ranges())
        for first in _FIRST_IDS:
            if first not in taken and not any(each.start < first + BUILD_IDS and first < each.stop for each in given):
                return first
        raise Rejected(f"Builds take ids from {_FIRST_IDS.start} to {_FIRST_IDS.stop}, and all of those are in use.")


def _has_user_namespaces() -> bool:
    return _MOST_NAMESPACES.exists() and _MOST_NAMESPACES.read_text().strip() != "0"


def _first_id(cache: Path) -> int:
    return int(cache.name.rpartition(".")[2])


def _is_old(cache: Path) -> bool:
    try:
        unused, age = (time.time() - (cache / name).stat().st_mtime for name in ("lock", "made"))
    except FileNotFoundError:
        return True
    return unused > _UNUSED_FOR or age > _OLDEST


def _subordinate_ranges() -> Iterator[range]:
    """Yield the ranges of ids that the machine has given to its users."""
    for path in ("/etc/subuid", "/etc/subgid"):
        with suppress(FileNotFoundError):
            for first, count in re.findall(r":(\d+):(\d+)", Path(path).read_text(errors="replace")):
                yield range(int(first), int(first) + int(count))


async def _output(*command: str) -> str:
    """Return what a program prints, or nothing if it cannot be run."""
    pipes = asyncio.subprocess
    with suppress(OSError):
        process = await asyncio.create_subprocess_exec(*command, stdout=pipes.PIPE, stderr=pipes.DEVNULL)
        return (await process.communicate())[0].decode(errors="replace")
    return ""
