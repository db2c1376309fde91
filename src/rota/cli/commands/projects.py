"""`rota project init`, `project launch` and `setup`.

A project is a folder, a Dockerfile, an image and a container that share one name. `rota setup` prepares a newcomer's
keys, ssh config and first project, and may be run again.
"""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from rota.cli.commands import images
from rota.cli.commands import images as dockerfiles
from rota.cli.commands.reservations import reserve, ssh
from rota.cli.output import note
from rota.cli.parsing import Parser
from rota.cli.prompts import ask, can_ask
from rota.client.transport import Transport
from rota.model.errors import BadInput, NotFound, RotaError
from rota.model.names import reservation_name
from rota.model.storage.images import image_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.server import ServerView

_FOLDERS = ("data", "notebooks", "outputs", "src")
_IGNORED = "/data/\n/outputs/\n__pycache__/\n.ipynb_checkpoints/\n"
_README = """\
# {name}

`rota project launch {name} --gpus 1` starts a container that has this folder at /workspace.
Its image is built from ~/dockerfiles/{name}.Dockerfile.
"""


def project_init(parser: Parser) -> None:
    parser.epilog = "It makes ~/workspace/NAME and ~/dockerfiles/NAME.Dockerfile. No file of yours is changed."
    parser.add_argument("name", metavar="NAME", nargs="?")
    images.add_dockerfile_options(parser)
    parser.flag("--no-git", help="do not make it a git repository")
    args = parser.parse()
    if not (typed := args.name or _ask_for_name("The project's name")):
        parser.error("the project has no name")
    name = image_name(reservation_name(typed))
    images.write_dockerfile(name, args)
    folder = dockerfiles.project_folder(name)
    try:
        _lay_out(folder, name)
    except OSError as error:
        raise RotaError(f"{error.filename} cannot be made: {error.strerror}.") from None
    if not args.no_git and not (folder / ".git").exists():
        _start_git(folder)
    note(f"{folder} is ready. `rota project launch {name} --gpus 1` builds its image and starts it.")


def project_launch(parser: Parser) -> None:
    parser.epilog = "It is `rota image update`, if the Dockerfile has changed, and then `rota deploy`."
    reserve.add_wait_flag(parser)
    args, transport, body = reserve.parse_new(parser)
    name = image_name(reservation_name(args.called))
    if args.image:
        raise BadInput("A project's image is built from its Dockerfile. For another, use `rota deploy --image`.")
    if not dockerfiles.dockerfile_path(name).exists():
        raise NotFound(
            f"There is no {dockerfiles.dockerfile_path(name)}. `rota project init {name}` makes the project."
        )
    image = images.build(transport, name)
    run = reserve.create_and_start(
        transport, reserve.with_project_defaults(transport, body), wait=not args.no_wait, image=name
    )
    if any(each["started_at"] and each["started_at"] < image["built_at"] for each in run["attempts"]):
        note(f"It still has the image's earlier build. For the new one, run `rota retire {name}` and then this again.")
    reserve.print_run(run, args.json)


def _ask_for_name(question: str) -> str:
    """Ask until the answer is a valid project name, and return it. An empty answer means none."""
    while typed := ask(question, ""):
        try:
            return image_name(reservation_name(typed))
        except BadInput as error:
            note(str(error))
    return ""


def _lay_out(folder: Path, name: str) -> None:
    """Make a project's folder with the usual contents. Leave a folder that already has files as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        for each in _FOLDERS:
            (folder / each).mkdir()
        (folder / ".gitignore").write_text(_IGNORED)
        (folder / "README.md").write_text(_README.format(name=name))


def _start_git(folder: Path) -> None:
    if not (git := shutil.which("git")):
        note("git is not installed, so it is not a repository.")
    elif (done := subprocess.run([git, "init", "--quiet"], cwd=folder, capture_output=True, text=True)).returncode:
        note(f"It is not a repository, since git failed: {done.stderr.strip()}")


def setup(parser: Parser) -> None:
    parser.epilog = "Other options, such as --framework, go to `rota project init`. With no terminal it asks nothing."
    parser.add_argument("--key", action="append", default=[], help="a laptop's public key, or its file; '' for none")
    parser.flag("--no-ssh-config", help="leave ~/.ssh alone")
    parser.add_argument("--project", metavar="NAME", help="make a first project; '' for none")
    args, for_project = parser.parse_known_args(parser.arguments)
    if for_project and not args.project:
        parser.error(f"{' '.join(for_project)} is not an option, or needs --project")
    transport = Transport()
    server: ServerView = transport.get("/server")
    note(f"You are {server['user']} on {server['host']}.")

    if not shutil.which("ssh"):
        note("OpenSSH's client is not installed here, so ~/.ssh is left alone. `rota ssh NAME` works without it.")
    elif not args.no_ssh_config:
        ssh.install(transport)
    added = [ssh.add_keys(transport, key) for key in args.key if key]
    if not transport.address.url and (added or (not args.key and _ask_for_key(transport))):
        note("Put this in the laptop's ~/.ssh/config:")
        print(ssh.laptop_block(None), end="")

    if (name := args.project) is None:
        name = _ask_for_name("A name for your first project, or Enter for none")
    if name:
        project_init(Parser("project init", "Make a project", [*for_project, "--", name]))
    else:
        note("`rota deploy NAME --gpus 1` gives you a GPU, and `rota jupyter NAME` a notebook on it.")


def _ask_for_key(transport: Transport) -> bool:
    while can_ask() and (key := ask("To work from a laptop, paste its ~/.ssh/id_ed25519.pub, or press Enter", "")):
        try:
            return bool(ssh.add_keys(transport, key))
        except BadInput as error:
            note(str(error))
    return False
