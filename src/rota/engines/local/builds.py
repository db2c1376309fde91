"""Has the daemon build an image from a recipe."""

import asyncio
import io
import tarfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from rota.engines.local.daemon import Daemon, Failed
from rota.engines.local.images import PRIVATE, Images, Pulling
from rota.engines.protocol import Build, Rejected
from rota.model.images import Recipe
from rota.model.units import CORE

_PERIOD = 100_000  # microseconds
_DOCKERFILE = ".rota.Dockerfile"


async def build(daemon: Daemon, images: Images, order: Build) -> AsyncGenerator[str | int, None]:
    """Its progress, and last the image's size. Until it is whole, the image of that name stays as it was."""
    ids = {"": ""}
    for name in (each.image for each in order.recipe.instructions):
        told = ""
        while name not in ids:
            try:
                ids[name] = await _vetted(images, name)
            except Pulling as news:
                if told != (told := f"{news}\n"):
                    yield told
    lines = [f"{head}{ids[image]}{tail}" for head, image, tail in order.recipe.instructions]
    archive = await asyncio.to_thread(_pack, order.recipe, [*lines, f"LABEL {PRIVATE}={order.name}"])
    query = {"t": images.tagged(order.name), "dockerfile": _DOCKERFILE, "forcerm": 1, "nocache": int(order.afresh)}
    limits = {} if (await daemon.about()).rootless else _limits(order)
    before = await images.find(images.tagged(order.name))
    async with aclosing(daemon.follow("/build", archive, **query, **limits)) as progress:
        async for step in progress:
            if text := step.get("stream"):
                yield text
    image = await images.inspect(order.name)
    if before and before["Id"] != image["Id"]:
        with suppress(Failed):  # a container has it
            await daemon.call("DELETE", f"/images/{before['Id']}")
    yield int(image["Size"])


async def _vetted(images: Images, name: str) -> str:
    """Its id, which unlike a name cannot be taken for anything else."""
    image = await images.inspect(name)
    if image["Config"].get("OnBuild"):
        raise Rejected(f"{name} has ONBUILD instructions, which Rota does not run. Choose another base.")
    return str(image["Id"]).removeprefix("sha256:")


def _limits(order: Build) -> dict[str, int]:
    memory = {"memory": order.memory, "memswap": order.memory} if order.memory else {}
    cpus = {"cpuperiod": _PERIOD, "cpuquota": max(_PERIOD * order.millicpus // CORE, 1000)} if order.millicpus else {}
    return memory | cpus


def _pack(recipe: Recipe, lines: list[str]) -> bytes:
    own = {
        _DOCKERFILE: ("\n".join([*lines, ""]).encode(), False),
        ".dockerignore": (b".rota.*\n.dockerignore\n", False),
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, (data, is_program) in {**recipe.files, **own}.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(data), 0o755 if is_program else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()
