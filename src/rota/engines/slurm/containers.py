"""Runs a job's command in an image, by whichever means the site has. The supervisor stays outside."""

import re
from collections.abc import Sequence

from rota.engines.protocol import Launch, Rejected
from rota.model.errors import quoted
from rota.supervisor.spool import Bind


def is_pyxis_option(word: str) -> bool:
    """Given to sbatch, these would put the supervisor itself in the container."""
    return word.startswith(("--container-", "--no-container-"))


def in_apptainer(program: str, launch: Launch, folders: Sequence[str | Bind], command: Sequence[str]) -> list[str]:
    image = launch.grant.image or ""
    source = image if _is_file(image) or "://" in image else f"docker://{image}"
    mounts = [
        f"--mount=type=bind,{_field('src', each.source)},{_field('dst', each.target)}{',ro' if each.read_only else ''}"
        for each in _binds(folders)
    ]
    gpus = ["--nv"] if launch.grant.shape.gpus.count else []
    return [program, "--quiet", "exec", *gpus, *mounts, f"--pwd={launch.request.folder}", "--", source, *command]


def pyxis_options(launch: Launch, folders: Sequence[str | Bind], with_image: bool) -> list[str]:
    """For srun. Empty for a job that has no use for Pyxis."""
    theirs = list(filter(is_pyxis_option, launch.request.passed_on))
    image = launch.grant.image if with_image else None
    if not (theirs or image):
        return []
    paths = (path for each in _binds(folders) for path in (each.source, each.target))
    if awkward := next((path for path in paths if re.search("[,:]", path)), None):
        raise Rejected(f"Pyxis cannot mount {quoted(awkward)}, which has a comma or a colon in its path.")
    mounts = [word.partition("=")[2] for word in theirs if word.startswith("--container-mounts=")]
    mounts += [f"{each.source}:{each.target}{':ro' if each.read_only else ''}" for each in _binds(folders)]
    ours = {"image": image and _for_enroot(image), "workdir": launch.request.folder}
    named = {word.partition("=")[0]: word for word in theirs}
    options = {f"--container-{name}": f"--container-{name}={value}" for name, value in ours.items() if value} | named
    return [*(options | {"--container-mounts": f"--container-mounts={','.join(mounts)}"}).values()]


def _binds(folders: Sequence[str | Bind]) -> list[Bind]:
    """A bare path is mounted at itself. Of two for one place, the later has it."""
    binds = (Bind(each, each) if isinstance(each, str) else each for each in folders)
    return list({bind.target: bind for bind in binds}.values())


def _field(key: str, path: str) -> str:
    escaped = path.replace('"', '""')
    return f'"{key}={escaped}"'


def _is_file(image: str) -> bool:
    return image.startswith("/") or image.endswith((".sif", ".sqsh"))


def _for_enroot(image: str) -> str:
    """It parts the registry from the name with #."""
    if _is_file(image):
        return image if image.startswith("/") else f"./{image}"
    return re.sub(r"^(localhost|[^/#]*[.:][^/#]*)/", r"\1#", image.removeprefix("docker://"))
