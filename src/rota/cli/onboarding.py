"""`rota setup`: a newcomer's keys, ssh config and first project. It may be run again."""

from __future__ import annotations

import shutil

from rota.cli import keys, projects, ssh_config
from rota.cli.display import note
from rota.cli.parsing import Parser
from rota.cli.questions import ask, can_ask
from rota.client.transport import Transport
from rota.model.errors import BadInput


def setup(parser: Parser) -> None:
    parser.epilog = "Other options, such as --framework, go to `rota project init`. With no terminal it asks nothing."
    parser.add_argument("--key", action="append", default=[], help="a laptop's public key, or its file; '' for none")
    parser.flag("--no-ssh-config", help="leave ~/.ssh alone")
    parser.add_argument("--project", metavar="NAME", help="make a first project; '' for none")
    args, for_project = parser.parse_known_args(parser.arguments)
    if for_project and not args.project:
        parser.error(f"{' '.join(for_project)} is not an option, or needs --project")
    transport = Transport()
    server = transport.get("/server")
    note(f"You are {server['user']} on {server['host']}.")

    if not shutil.which("ssh"):
        note("OpenSSH's client is not installed here, so ~/.ssh is left alone. `rota ssh NAME` works without it.")
    elif not args.no_ssh_config:
        ssh_config.install(transport)
    added = [keys.add(transport, key) for key in args.key if key]
    if not transport.address.url and (added or (not args.key and _ask_for_key(transport))):
        note("Put this in the laptop's ~/.ssh/config:")
        print(ssh_config.laptop_block(None), end="")

    if (name := args.project) is None:
        name = projects.ask_for_name("A name for your first project, or Enter for none")
    if name:
        projects.project_init(Parser("project init", "Make a project", [*for_project, "--", name]))
    else:
        note("`rota deploy NAME --gpus 1` gives you a GPU, and `rota jupyter NAME` a notebook on it.")


def _ask_for_key(transport: Transport) -> bool:
    while can_ask() and (key := ask("To work from a laptop, paste its ~/.ssh/id_ed25519.pub, or press Enter", "")):
        try:
            return bool(keys.add(transport, key))
        except BadInput as error:
            note(str(error))
    return False
