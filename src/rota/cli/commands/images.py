"""`rota image`: writes a project's Dockerfile, has it built, and offers to add a container's pip packages to it."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rota.cli.output import local_time, note, plain, print_json, print_listing
from rota.cli.prompts import ask, once_confirmed
from rota.client import calls, images
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, NotFound, Refused, RotaError, quoted
from rota.model.storage.images import image_name, packages_folder
from rota.model.words import format_size

FRAMEWORKS = {"pytorch": "2.15.0", "jax": "", "tensorflow": "2.21.0", "python": "3.14"}  # with their default versions
# From each release of PyTorch on, the CUDA of the image to take. No one CUDA has images for all releases.
_CUDA_OF_PYTORCH = {
    (2, 15): "cuda13.2-cudnn9",
    (2, 12): "cuda13.0-cudnn9",
    (2, 7): "cuda12.8-cudnn9",
    (2, 4): "cuda12.4-cudnn9",
    (2, 1): "cuda12.1-cudnn8",
}
USES = {
    "general": ("numpy", "pandas", "matplotlib", "scikit-learn"),
    "vision": ("pillow", "opencv-python-headless", "albumentations", "matplotlib"),
    "language": ("transformers", "datasets", "sentencepiece"),
    "reinforcement": ("gymnasium", "tensorboard"),
    "none": (),
}
_TOOLS = ("ca-certificates", "curl", "git", "rsync")
_NOTEBOOKS = ("jupyterlab", "ipykernel")


def dockerfile_path(project: str) -> Path:
    return _in_any_case("~/dockerfiles", f"{project}.Dockerfile")


def project_folder(project: str) -> Path:
    return _in_any_case("~/workspace", project)


def _in_any_case(parent: str, name: str) -> Path:
    """Return the path of `name` in a folder, preferring an entry that exists in another letter case.

    As with images and reservations, a project's name may be typed in any case.
    """
    parent = os.path.expanduser(parent)
    if not os.path.lexists(os.path.join(parent, name)):
        with suppress(OSError):
            name = min((each for each in os.listdir(parent) if each.lower() == name.lower()), default=name)
    return Path(parent, name)


def compose(project: str, base: str, use: str, packages: Sequence[str], version: str = "") -> str:
    """Return a new Dockerfile's text.

    `base` is a framework's name, which also brings common tools and JupyterLab, or any image, which brings nothing.
    """
    head = (
        f"# Edit this, then run `rota image update {project}`.\n"
        f"# COPY takes its files from ~/workspace/{project}. Containers run as you, so install system packages here.\n"
    )
    if base.lower() in FRAMEWORKS:
        image, more = _framework(base.lower(), version or FRAMEWORKS[base.lower()])
        # PyTorch's images have Ubuntu's own Python, in which pip otherwise installs nothing.
        start = f"FROM {image}\nENV PIP_BREAK_SYSTEM_PACKAGES=1\n\n{apt_line(_TOOLS)}{pip_line([*more, *_NOTEBOOKS])}"
    elif re.fullmatch(r"\w[\w.:/@-]*", base):
        start = f"FROM {base}\n"
    else:
        raise BadInput(f"{quoted(base)} is not an image. Write it like python:3.12.")
    return head + start + pip_line(USES[use]) + pip_line(packages)


def _framework(name: str, version: str) -> tuple[str, list[str]]:
    """Return the base image for a version of a framework, and the packages to add to it."""
    if name == "jax":
        pin = f"=={version}" if version else ""
        return _framework("python", FRAMEWORKS["python"])[0], [f"jax[cuda12]{pin}", "flax", "optax"]
    if name == "python":
        return f"docker.io/library/python:{version}-slim", []
    major, minor, patch = [*map(int, version.split(".")), 0][:3]
    if name == "tensorflow":
        return f"docker.io/tensorflow/tensorflow:{major}.{minor}.{patch}-gpu", []
    if not (cuda := next((cuda for first, cuda in _CUDA_OF_PYTORCH.items() if (major, minor) >= first), None)):
        raise BadInput(f"PyTorch {version} is older than 2.1. Name its image with --base pytorch/pytorch:TAG.")
    return f"docker.io/pytorch/pytorch:{major}.{minor}.{patch}-{cuda}-runtime", []


def _read_framework(text: str) -> tuple[str, str]:
    """Split a framework like pytorch or pytorch:2.9.1 into its name and its version."""
    match = re.fullmatch(r"([a-z]+)(?:(?::|==)([0-9]{1,3}\.[0-9]{1,3}(?:\.[0-9]{1,3})?))?", text.strip().lower())
    if not match or match[1] not in FRAMEWORKS:
        raise BadInput(
            f"{quoted(text)} is not a framework. Use {', '.join(FRAMEWORKS)}, or a version as in pytorch:2.9.1."
        )
    return match[1], match[2] or ""


def apt_line(packages: Sequence[str]) -> str:
    """Return the RUN line that installs the system packages, or nothing if there are none."""
    if invalid := next((each for each in packages if not re.fullmatch(r"[a-z0-9][\w.+:=~/-]*", each)), None):
        raise BadInput(f"{quoted(invalid)} is not a system package. Write it like ffmpeg or libgl1.")
    install = f"DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {shlex.join(packages)}"
    return f"RUN apt-get update \\\n    && {install} \\\n    && rm -rf /var/lib/apt/lists/*\n" if packages else ""


def pip_line(packages: Sequence[str]) -> str:
    """Return the RUN line that installs the packages, or nothing if there are none."""
    if invalid := next((each for each in packages if not (each.isprintable() and each[:1].isalnum())), None):
        raise BadInput(f"{quoted(invalid)} is not a package. Write it like timm or 'numpy<2'.")
    return f"RUN python3 -m pip install --no-cache-dir {shlex.join(packages)}\n" if packages else ""


def split_packages(texts: Sequence[str]) -> list[str]:
    """Split lists of pip requirements at spaces and commas.

    Those inside one requirement, as in `numpy >= 1.2, <2` or `ray[a,b]`, do not split it.
    """
    unspaced = (re.sub(r"\s*([<>=!~]=|[<>])\s*", r"\1", text) for text in texts)
    words = (word for text in unspaced for word in re.findall(r"(?:\[[^\]]*\]|,(?=[<>=!~])|[^\s,])+", text))
    return [word.replace(" ", "") for word in words]


def save_dockerfile(project: str, dockerfile: str) -> Path:
    path = dockerfile_path(project).resolve()
    draft = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(dockerfile.encode(errors="surrogateescape"))
        draft.replace(path)
    except OSError as error:
        raise RotaError(f"{path} cannot be written: {error.strerror}.") from None
    return path


TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any

    from rota.cli.parsing import Parser
    from rota.wire.runs import RunView
    from rota.wire.storage import ImageView

_TEAM_HELP = "make it this team's, for its members to use and change"


def image_create(parser: Parser) -> None:
    parser.epilog = "It writes ~/dockerfiles/NAME.Dockerfile, unless you have, and builds that."
    parser.add_argument("name", metavar="NAME")
    add_dockerfile_options(parser)
    parser.add_argument("--team", help=_TEAM_HELP)
    parser.flag("--no-build", help="only write the Dockerfile")
    _add_build_options(parser)
    parser.json_flag()
    args = parser.parse()
    if args.no_build and (args.json or any(_build_options(args).values())):
        parser.error("--team, --json, --build-arg and limits are for a build. Give them to `rota image update`")
    name = image_name(args.name)
    write_dockerfile(name, args)
    if args.no_build:
        note(f"`rota image update {name}` builds it.")
    else:
        _report_built(build(Transport(), name, replace=False, **_build_options(args)), args.json)


def image_update(parser: Parser) -> None:
    parser.epilog = (
        "It builds ~/dockerfiles/NAME.Dockerfile again. Containers that exist keep the image that they have."
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--add", metavar="PACKAGES", action="append", default=[], help="first add these for pip")
    parser.add_argument("--apt", metavar="PACKAGES", action="append", default=[], help="first add these for apt")
    parser.add_argument("--team", help=_TEAM_HELP)
    parser.flag("--no-cache", help="run every step again")
    _add_build_options(parser)
    parser.json_flag()
    args = parser.parse()
    name, packages = image_name(args.name), split_packages(args.add)
    apt = " ".join(args.apt).replace(",", " ").split()
    _report_built(build(Transport(), name, packages, apt, afresh=args.no_cache, **_build_options(args)), args.json)


def _add_build_options(parser: Parser) -> None:
    kept = "a value for ARG; later builds keep these until you give others, or ''"
    parser.add_argument("--build-arg", metavar="NAME=VALUE", action="append", help=kept)
    parser.add_argument("--cpus", help="for the build's run (default: 1)")
    parser.add_argument("--memory", metavar="SIZE", help="for the build's run (default: 4G)")
    parser.add_argument("--time", metavar="DURATION", help="the time limit of the build's run")


def _build_options(args: Namespace) -> dict[str, Any]:
    arguments = None if args.build_arg is None else list(filter(None, args.build_arg))
    return {"team": args.team, "arguments": arguments, "cpus": args.cpus, "memory": args.memory, "time": args.time}


def image_list(parser: Parser) -> None:
    def row(image: ImageView) -> list[object]:
        owner = image["user"] or f"team {image['team']}"
        return [image["name"], owner, format_size(image["size"]), local_time(image["built_at"])]

    parser.flag("--all", "-a", help="as an admin, everyone's")
    parser.json_flag()
    args = parser.parse()
    found: list[ImageView] = Transport().get("/images", everyone=args.all)
    if found or args.json:
        print_listing(args.json, found, ["NAME", "OWNER", "SIZE", "BUILT"], row)
    else:
        note("You have no images. `rota image create NAME` makes one.")


def image_delete(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--team", help="this team's, and not your own")
    parser.add_argument("--user", help="as an admin, someone else's")
    parser.flag("-y", "--yes", help="do not ask first if a workflow or a service names it")
    args, transport = parser.parse(), Transport()
    path = f"/images/{segment(args.name)}"
    once_confirmed(lambda yes: transport.delete(path, team=args.team, user=args.user, confirmed=yes), args.yes)
    note(f"{args.name} is deleted. Its Dockerfile is kept.")


def image_prune(parser: Parser) -> None:
    parser.epilog = "Your images stay, and their next builds run every step."
    parser.add_argument("--user", help="as an admin, someone else's")
    Transport().delete("/build-cache", user=parser.parse().user)
    note("The build cache is removed.")


def add_dockerfile_options(parser: Parser) -> None:
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--framework", metavar="NAME[:VERSION]", help=f"{', '.join(FRAMEWORKS)} (default: pytorch)")
    start.add_argument("--base", metavar="IMAGE", help="start from this image, and add only what you name")
    parser.add_argument("--use", type=str.lower, choices=USES, help="add the usual packages for this work")
    parser.add_argument("--packages", metavar="PACKAGES", action="append", help="more for pip, as in 'timm einops'")


def write_dockerfile(name: str, args: Namespace) -> None:
    """Write a project's Dockerfile from the options, asking for what they leave out. Never replace one."""
    path, chosen = dockerfile_path(name), any((args.framework, args.base, args.use, args.packages))
    if path.exists() and not chosen:
        note(f"{path} is there already, and is used as it is.")
        return
    base, version = (
        (args.base, "") if args.base else _read_framework(args.framework or ask("Framework", "pytorch", FRAMEWORKS))
    )
    use = args.use or ("none" if args.base else ask("Use", "general", USES))
    packages = args.packages or ([] if chosen else [ask("More packages for pip", "")])
    dockerfile = compose(name, base.strip(), use, split_packages(packages), version)
    if path.exists() and images.read_dockerfile(path) != dockerfile:
        raise Refused(f"{path} is there already, and says something else. Edit it, or remove it first.")
    save_dockerfile(name, dockerfile)
    note(f"Wrote {path}, which is yours to edit.")


def build(
    transport: Transport, name: str, packages: Sequence[str] = (), apt: Sequence[str] = (), **options: object
) -> ImageView:
    """Build a project's image if it has changed, and show the log.

    Extra `packages` for pip and for `apt` are saved in the Dockerfile only if the build succeeds.
    """
    path = dockerfile_path(name)
    if not path.exists():
        raise NotFound(f"There is no {path}. `rota image create {name}` writes one.")
    dockerfile = images.read_dockerfile(path)
    if added := _as_root(dockerfile, apt_line(apt)) + pip_line(packages):
        dockerfile = f"{dockerfile.rstrip()}\n{added}"
    queued = images.submit_build(transport, name, dockerfile, project_folder(name), **options)
    if queued["run"] and (run := _follow(transport, queued["run"]))["state"] != "completed":
        hint = f"Edit {path}, then run `rota image update {name}`." if run["state"] == "failed" and not added else ""
        raise RotaError(f"{name} was not built, in run {run['id']}. {run['reason']}\n{hint}".strip())
    if added:
        save_dockerfile(name, dockerfile)
    return images.built_by(transport, queued)


def _as_root(dockerfile: str, line: str) -> str:
    """Return a line that runs as root after the Dockerfile's last stage, whose base image may have another user."""
    last = re.findall(r"(?im)^[ \t]*(?:FROM\b|USER[ \t]+(\S+))", dockerfile)[-1:]
    return f"USER root\n{line}" if line and last != ["root"] else line


def _follow(transport: Transport, run_id: int) -> RunView:
    """Show a build's log until it ends, and return its run. Ctrl-C cancels it."""
    decoder, reason = codecs.getincrementaldecoder("utf-8")("replace"), ""
    try:
        for kind, content in calls.attach(transport, run_id):
            if kind != b"r":
                _print_build_output(decoder.decode(content))
            elif (run := content)["state"] == "pending" and run["reason"] != reason:
                note(f"The build is run {run_id}, and is waiting. {(reason := run['reason'])}")
    except KeyboardInterrupt:
        Transport(transport.address).post(calls.run_path(run_id, "/cancel"))
        raise
    ended: RunView = run
    return ended


def _print_build_output(text: str) -> None:
    """Print a build's output without escape sequences, so that a base image cannot drive the terminal."""
    lines = (
        re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text).replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
    )
    print("\n".join(map(plain, lines)), end="", file=sys.stderr, flush=True)


def _report_built(image: ImageView, as_json: bool) -> None:
    if as_json:
        print_json(image)
    name = image["name"]
    note(f"{name} is built ({format_size(image['size'])}). `rota deploy {name}` runs it, and so does --image {name}.")


def offer_to_save(transport: Transport, run: RunView, image: str, save: bool | None, may_ask: bool) -> None:
    """Offer to add the packages that pip installed in a container to its image.

    They are in the owner's home folder, so they outlive the container whatever the answer.
    """
    if save is False or run["user"] != transport.get("/server")["user"]:
        return
    own = next((each for each in transport.get("/images") if each["name"].lower() == image.lower()), None)
    name = own["name"] if own else run["name"]
    path = dockerfile_path(name)
    dockerfile = images.read_dockerfile(path) if path.exists() else ""
    if not (packages := [each for each in _installed(image) if each not in dockerfile.split()]):
        if save:
            note("There are no newly installed packages to save.")
        return
    note(f"These are installed in your home, and are not in the image: {' '.join(packages)}.")
    built_by_teammate = own and not dockerfile
    name_is_taken = dockerfile and not own  # by the Dockerfile of some other image
    if built_by_teammate or name_is_taken:
        hint = f"Add them to the Dockerfile of {image} yourself."
        if save:
            raise Refused(f"They cannot be saved: {path} is not what it was built from. {hint}")
        note(hint)
    elif save or (may_ask and ask(f"Add them to {path}, and build it?", "no", ("yes", "no")) == "yes"):
        if not own:
            save_dockerfile(name, compose(name, image, "none", []))
        build(transport, name, packages)
        note(f"They are saved in your image {name}, which `rota deploy {name}` runs.")
    else:
        note(f"They are kept for {image}. `rota retire {run['id']} --save-packages` adds them.")


def _installed(image: str) -> list[str]:
    """Return the packages that the user installed by name for an image, as `name==version`.

    Dependencies are left out because pip brings them anyway, and installs from a folder because a build would not have
    the folder.
    """
    found = Path.home().glob(f"{packages_folder(image)}/lib*/python*/site-packages/*.dist-info/REQUESTED")
    names = (each.parent.stem for each in found if not each.with_name("direct_url.json").exists())
    return sorted({name.replace("-", "==") for name in names if re.fullmatch(r"\w[\w.]*-[\w.+]+", name)})
