"""Builds an image: gives Buildah the base images, runs it, and loads the result into the daemon."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Iterator, NoReturn, Sequence

from rota.node import descriptors
from rota.node.builds.buildah import Buildah, BuildFailed
from rota.node.builds.daemon import Daemon
from rota.node.isolation.cgroups import Cgroup
from rota.node.isolation.mount_sources import as_owner
from rota.node.job.spawn import Confinement, confine, fork
from rota.node.spool import BuildPlan, Spec

_EMPTY_LAYER = bytes(1024)


def start(spec: Spec, cgroup: Cgroup, stdio: Sequence[int]) -> int:
    """Start the spec's build in a child process, and return its pid."""
    return fork(lambda: _run(spec, cgroup, stdio))


def _run(spec: Spec, cgroup: Cgroup, stdio: Sequence[int]) -> NoReturn:
    assert spec.build
    # It needs none of a job's mounts, and Landlock would forbid its own.
    confine(replace(spec, identity=None, denied_files=[]), Confinement(cgroup), stdio)
    descriptors.close_all_but(0, 1, 2)
    try:
        _Build(spec, spec.build).run()
    except Exception as error:  # this process ends here, so the log is the only place for it
        if str(error):
            _say(f"The build failed: {error}")
        os._exit(1)
    os._exit(0)


def _say(text: str) -> None:
    os.write(2, f"rota: {text}\n".encode(sys.getfilesystemencoding(), "replace"))


class _Build:
    def __init__(self, spec: Spec, plan: BuildPlan) -> None:
        self._spec, self._plan = spec, plan
        self._scratch = spec.environment["ROTA_SCRATCH"]
        self._daemon, self._buildah = Daemon(plan.socket), Buildah(spec, plan, self._scratch)

    def run(self) -> None:
        with self._cache():
            cached = {image: self._import(image) for image in set(self._plan.bases.values())}
            contexts = [
                f"--build-context={name}=docker-image://{cached[image]}" for name, image in self._plan.bases.items()
            ]
            self._load(self._build(contexts))

    @contextmanager
    def _cache(self) -> Iterator[None]:
        """Lock the owner's cache. The lock file is empty unless a build was killed, and left its containers there."""
        with open(os.path.join(self._plan.cache, "lock"), "a+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._buildah.configure()
            if os.fstat(lock.fileno()).st_size:
                self._buildah.succeeds("rm", "--all")
            lock.write(b".")
            try:
                yield
            finally:
                lock.truncate(0)

    def _import(self, image: str) -> str:
        """Copy one of the daemon's images to the cache, unless it is there. Return its name in the cache.

        Its whole id goes on no command line, since whoever sees that in `ps` could get a private image from the daemon.
        """
        cached, archive = f"localhost/base:{hashlib.sha256(image.encode()).hexdigest()}", f"{self._scratch}/base.tar"
        if not self._buildah.succeeds("inspect", "--type=image", cached):
            _say("Copying a base image to your build cache.")
            with as_owner(self._spec.identity):
                file = open(archive, "wb")  # noqa: SIM115  root's rights must be back for the daemon
            with file:
                self._daemon.export(image, file)
            imported = self._buildah.output("pull", "--quiet", f"docker-archive:{archive}")
            self._buildah.output("tag", _checked_digest(imported.split()[-1])[:12], cached)
            with as_owner(self._spec.identity):
                os.unlink(archive)
        return cached

    def _build(self, contexts: list[str]) -> str:
        """Run the Dockerfile, and return the id of the image in the cache."""
        id_file, context = f"{self._scratch}/id", self._plan.context or f"{self._scratch}/empty"
        with as_owner(self._spec.identity):
            os.makedirs(context, exist_ok=True)
        self._buildah.build(*self._spec.command[2:], *contexts, f"--iidfile={id_file}", context)
        with as_owner(self._spec.identity), open(id_file) as file:
            return _checked_digest(file.read(100).strip())

    def _load(self, image: str) -> None:
        """Give the daemon a built image, under the plan's name and labels.

        The layers that the daemon has are not copied, since a base's may be gigabytes. An empty one stands in for each:
        Buildah writes no layer whose file is there, and the daemon reads none that it has.
        """
        _say("Saving the image.")
        config, digests = self._describe(image)
        folder = f"{self._scratch}/image"
        known = max((self._daemon.layers_shared(each, digests) for each in self._plan.relatives), default=0)
        with as_owner(self._spec.identity):
            os.makedirs(f"{folder}/blobs/sha256")
            for digest in set(digests[:known]) - set(digests[known:]):
                with open(_blob(folder, digest), "wb") as file:
                    file.write(_EMPTY_LAYER)
        self._buildah.output("push", "--quiet", "--compression-level=0", image, f"oci:{folder}")
        with ExitStack() as opened:
            with as_owner(self._spec.identity):
                layers = [opened.enter_context(open(path, "rb")) for path in _layers_in(folder)]
            self._daemon.load(self._plan.tag, config, layers)

    def _describe(self, image: str) -> tuple[dict[str, Any], list[str]]:
        """Return an image's configuration with the plan's labels, and the digests of its layers."""
        config = json.loads(json.loads(self._buildah.output("inspect", "--type=image", image))["Config"])
        settings = config.setdefault("config", {})
        settings["Labels"] = {**(settings.get("Labels") or {}), **self._plan.labels}
        return config, [_checked_digest(each) for each in config["rootfs"].get("diff_ids") or ()]


def _layers_in(folder: str) -> list[str]:
    """Return the paths of the layers of the one image in an OCI layout."""
    with open(f"{folder}/index.json", "rb") as index:
        (image,) = json.load(index)["manifests"]
    with open(_blob(folder, image["digest"]), "rb") as manifest:
        return [_blob(folder, layer["digest"]) for layer in json.load(manifest).get("layers") or ()]


def _blob(folder: str, digest: str) -> str:
    return f"{folder}/blobs/sha256/{_checked_digest(digest)}"


def _checked_digest(text: str) -> str:
    if not (match := re.fullmatch("(?:sha256:)?([0-9a-f]{64})", text)):
        raise BuildFailed(f"{text[:100]!r} is not a digest.")
    return match[1]
