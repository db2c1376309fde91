"""`rota image ...`."""

from __future__ import annotations

import re
import sys

from rota.cli import recipes
from rota.cli.display import local_time, note, plain, print_json, print_listing
from rota.cli.questions import ask
from rota.client import images
from rota.client.transport import Transport, segment
from rota.model.errors import NotFound, Refused, RotaError
from rota.model.images import image_name
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rota.cli.parsing import Parser
    from rota.client.calls import Json

_TEAM = "make it this team's, for its members to use and change"


def image_create(parser: Parser) -> None:
    parser.epilog = "It writes ~/dockerfiles/NAME.Dockerfile, unless you have, and builds that."
    parser.add_argument("name", metavar="NAME")
    add_recipe_options(parser)
    parser.add_argument("--team", help=_TEAM)
    parser.flag("--no-build", help="only write the Dockerfile")
    parser.json_flag()
    args = parser.parse()
    if args.no_build and (args.team or args.json):
        parser.error("--team and --json are for a build. Give them to `rota image update`")
    name = image_name(args.name)
    write_dockerfile(name, args)
    if args.no_build:
        note(f"`rota image update {name}` builds it.")
    else:
        _tell(build(Transport(), name, team=args.team, replace=False), args.json)


def image_update(parser: Parser) -> None:
    parser.epilog = (
        "It builds ~/dockerfiles/NAME.Dockerfile again. Containers that exist keep the image that they have."
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--add", metavar="PACKAGES", action="append", default=[], help="first add these for pip")
    parser.add_argument("--team", help=_TEAM)
    parser.flag("--no-cache", help="run every step again")
    parser.json_flag()
    args = parser.parse()
    name, packages = image_name(args.name), recipes.split_packages(args.add)
    _tell(build(Transport(), name, packages, team=args.team, afresh=args.no_cache), args.json)


def image_list(parser: Parser) -> None:
    def row(image: Json) -> list[object]:
        owner = image["user"] or f"team {image['team']}"
        return [image["name"], owner, format_size(image["size"]), local_time(image["built_at"])]

    parser.flag("--all", "-a", help="as an admin, everyone's")
    parser.json_flag()
    args = parser.parse()
    if (found := Transport().get("/images", everyone=args.all)) or args.json:
        print_listing(args.json, found, ["NAME", "OWNER", "SIZE", "BUILT"], row)
    else:
        note("You have no images. `rota image create NAME` makes one.")


def image_delete(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--team", help="this team's, and not your own")
    parser.add_argument("--user", help="as an admin, someone else's")
    args = parser.parse()
    Transport().delete(f"/images/{segment(args.name)}", team=args.team, user=args.user)
    note(f"{args.name} is deleted. Its Dockerfile is kept.")


def add_recipe_options(parser: Parser) -> None:
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--framework", type=str.lower, choices=recipes.FRAMEWORKS, help="(default: pytorch)")
    start.add_argument("--base", metavar="IMAGE", help="start from this image, and add only what you name")
    parser.add_argument("--use", type=str.lower, choices=recipes.USES, help="add the usual packages for this work")
    parser.add_argument("--packages", metavar="PACKAGES", action="append", help="more for pip, as in 'timm einops'")


def write_dockerfile(name: str, args: Namespace) -> None:
    """One that is there is never replaced."""
    path, chosen = recipes.dockerfile_path(name), any((args.framework, args.base, args.use, args.packages))
    if path.exists() and not chosen:
        note(f"{path} is there already, and is used as it is.")
        return
    base = args.base or args.framework or ask("Framework", "pytorch", recipes.FRAMEWORKS)
    use = args.use or ("none" if args.base else ask("Use", "general", recipes.USES))
    packages = args.packages or ([] if chosen else [ask("More packages for pip", "")])
    dockerfile = recipes.compose(name, base.strip(), use, recipes.split_packages(packages))
    if path.exists() and images.read_dockerfile(path) != dockerfile:
        raise Refused(f"{path} is there already, and says something else. Edit it, or remove it first.")
    recipes.save(name, dockerfile)
    note(f"Wrote {path}, which is yours to edit.")


def build(transport: Transport, name: str, packages: list[str] | None = None, **options: object) -> Json:
    """The Dockerfile gains the `packages` only once it has been built with them."""
    path = recipes.dockerfile_path(name)
    if not path.exists():
        raise NotFound(f"There is no {path}. `rota image create {name}` writes one.")
    dockerfile = images.read_dockerfile(path)
    if packages:
        dockerfile = f"{dockerfile.rstrip()}\n{recipes.install(packages)}"
    try:
        image = images.build(transport, name, dockerfile, recipes.project_folder(name), _show, **options)
    except RotaError as error:
        if type(error) is not RotaError or packages:
            raise
        raise RotaError(f"{error}\nEdit {path}, then run `rota image update {name}`.") from None
    if packages:
        recipes.save(name, dockerfile)
    return image


def _show(text: str) -> None:
    """A base image's programs must not be able to drive this terminal."""
    lines = (
        re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text).replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
    )
    print("\n".join(map(plain, lines)), end="", file=sys.stderr, flush=True)


def _tell(image: Json, as_json: bool) -> None:
    if as_json:
        print_json(image)
    name = image["name"]
    note(f"{name} is built ({format_size(image['size'])}). `rota deploy {name}` runs it, and so does --image {name}.")
