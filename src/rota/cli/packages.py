"""Offers to put what was installed with pip in a container into its image."""

from __future__ import annotations

import re
from pathlib import Path

from rota.cli import images, recipes
from rota.cli.display import note
from rota.cli.questions import ask
from rota.client.images import read_dockerfile
from rota.model.errors import Refused
from rota.model.images import packages_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.calls import Json
    from rota.client.transport import Transport


def offer_to_save(transport: Transport, run: Json, save: bool | None, may_ask: bool) -> None:
    """They are in the owner's home, so they outlive the container whatever the answer."""
    if save is False or run["user"] != transport.get("/server")["user"]:
        return
    own = next((each for each in transport.get("/images") if each["name"].lower() == run["image"].lower()), None)
    name = own["name"] if own else run["name"]
    path = recipes.dockerfile_path(name)
    dockerfile = read_dockerfile(path) if path.exists() else ""
    if not (packages := [each for each in _installed(run["image"]) if each not in dockerfile.split()]):
        if save:
            note("There are no newly installed packages to save.")
        return
    note(f"These are installed in your home, and are not in the image: {' '.join(packages)}.")
    # Its Dockerfile is a teammate's, or the name is taken by that of something else.
    if not dockerfile if own else dockerfile:
        way = f"Add them to the Dockerfile of {run['image']} yourself."
        if save:
            raise Refused(f"They cannot be saved: {path} is not what it was built from. {way}")
        note(way)
    elif save or (may_ask and ask(f"Add them to {path}, and build it?", "no", ("yes", "no")) == "yes"):
        if not own:
            recipes.save(name, recipes.compose(name, run["image"], "none", []))
        images.build(transport, name, packages)
        note(f"They are saved in your image {name}, which `rota deploy {name}` runs.")
    else:
        note(f"They are kept for {run['image']}. `rota retire {run['id']} --save-packages` adds them.")


def _installed(image: str) -> list[str]:
    """Those that were asked for by name, since a dependency comes by itself and a folder would not be there."""
    found = Path.home().glob(f"{packages_folder(image)}/lib*/python*/site-packages/*.dist-info/REQUESTED")
    names = (each.parent.stem for each in found if not each.with_name("direct_url.json").exists())
    return sorted({name.replace("-", "==") for name in names if re.fullmatch(r"\w[\w.]*-[\w.+]+", name)})
