"""The subcommands of `rota`: one module for each subject, and the table that lists them.

To add a command, write a function that takes a `Parser`, and list it in `SECTIONS`. The function has the command's
name, with `_` for a space or a hyphen. Help, Tab completion and docs/reference/commands.md all come from the table and
the parsers. The table holds only strings, so that running one command imports no other.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rota.cli.parsing import Parser

    Command = Callable[[Parser], int | None]

# Heading in `rota --help`, then module under rota.cli, then each command with its summary.
SECTIONS = {
    "Jobs": {
        "commands.runs.submit": {
            "run": "Run a command in the foreground",
            "submit": "Queue a script or a command, and print its id",
            "shell": "Open a shell on the resources that you ask for",
        },
        "commands.runs.show": {
            "ls": "List runs",
            "show": "Show one run in full",
            "why": "Say why a run waits, or why it ended",
            "logs": "Print a run's output",
            "wait": "Wait for runs to end, and exit with their status",
        },
        "commands.runs.cancel": {
            "cancel": "End runs",
            "hold": "Keep waiting runs from starting",
            "release": "Let held runs start",
            "requeue": "Start runs again under the same id",
        },
        "commands.runs.metrics": {
            "metrics": "Show the metrics and progress that a run has reported",
            "sweep": "Compare a sweep's trials, and name the best",
        },
        "commands.runs.artifacts": {
            "artifacts": "List or fetch what a run left in its outputs folder",
            "artifacts add": "Upload files into a run's outputs folder",
            "artifacts remove": "Remove the outputs of runs that have ended",
        },
        "commands.runs.fetch": {"fetch": "Bring the outputs of a run that was shipped from this machine"},
        "commands.top": {"top": "Watch the GPUs, their holders and the queue"},
    },
    "Reservations": {
        "commands.reservations.reserve": {
            "reserve": "Hold an instance until you give it back, and print its id",
            "deploy": "Make a reservation with a name, and start it",
            "retire": "Stop a reservation and remove it, which frees its GPUs",
            "extend": "Give a run more time",
            "keep-alive": "Keep a reservation from being stopped as idle, for a while",
        },
        "commands.reservations.exec": {
            "ssh": "Open a shell in a reservation",
            "exec": "Run a command in a reservation",
        },
        "commands.reservations.forward": {
            "jupyter": "Open JupyterLab in a reservation",
            "forward": "Bring a reservation's port to this machine",
            "gateway": "Carry an SSH connection into a reservation; ssh runs this",
            "tunnel": "Carry a connection to this machine's server; an ssh:// login runs this",
        },
        "commands.reservations.ssh": {
            "ssh-config": "Make `ssh NAME.rota` work, for scp, rsync and VS Code too",
            "key add": "Let an SSH key into your reservations",
            "key list": "List your SSH keys",
            "key remove": "Remove an SSH key",
        },
    },
    "Projects, containers and images": {
        "commands.projects": {
            "setup": "Set up your keys, ssh and a first project",
            "project init": "Start a project: its folder, git repository and Dockerfile",
            "project launch": "Build a project's image if it has changed, and deploy it",
        },
        "commands.reservations.containers": {
            "container create": "Make a reservation without starting it",
            "container start": "Start a stopped reservation",
            "container attach": "Open a shell in a reservation",
            "container pause": "Suspend a reservation's processes",
            "container unpause": "Resume a reservation's processes",
            "container stop": "End a reservation's processes, and keep its files",
            "container remove": "Remove a stopped reservation",
            "container list": "List your reservations",
            "container stats": "Show what your reservations are using",
        },
        "commands.images": {
            "image create": "Write a Dockerfile for a framework, and build it",
            "image update": "Build an image again from its Dockerfile",
            "image list": "List your images and your teams'",
            "image delete": "Delete an image, and keep its Dockerfile",
            "image prune": "Remove your build cache",
        },
        "commands.storage.registries": {
            "registry login": "Keep a login with which private images are pulled",
            "registry list": "List your registry logins and your teams'",
            "registry logout": "Remove a registry login",
        },
    },
    "Storage": {
        "commands.storage.files": {
            "workspace list": "Show where your workspaces are",
            "workspace set": "Put a team's or a user's workspace somewhere else",
            "cp": "Copy files between this machine and a bucket or workspace",
            "files": "List the files of a bucket or workspace",
            "files remove": "Remove files from a bucket or workspace",
        },
        "commands.storage.volumes": {
            "volume create": "Make a disk that outlives the runs that it is attached to",
            "volume list": "List the volumes that you may use",
            "volume resize": "Make a volume larger",
            "volume remove": "Remove a volume and its data",
        },
        "commands.storage.buckets": {
            "bucket add": "Name a bucket in S3, Google Cloud Storage or Azure",
            "bucket list": "List the buckets that you may use",
            "bucket remove": "Forget a bucket; what is in it stays",
        },
        "commands.storage.secrets": {
            "secret set": "Keep a value that runs are given with --secret",
            "secret list": "List your secrets and your teams', without their values",
            "secret remove": "Remove a secret",
        },
        "commands.storage.disk": {
            "storage": "Show who uses how much of the server's disk",
            "logs remove": "Remove the logs of runs that have ended",
        },
    },
    "Workflows, services and queries": {
        "commands.manifests": {
            "apply": "Make workflows, services, pools and the rest as manifests say",
            "get": "List what manifests have made, or print it as manifests",
            "delete": "Delete what manifests have made",
            "template": "Print an example of a manifest or a task",
            "schema": "Print a JSON Schema of manifests or tasks, for an editor",
        },
        "commands.workflows": {
            "workflow start": "Run a workflow now",
            "workflow rerun": "Run a workflow again from where it failed",
            "workflow wait": "Wait for a workflow's latest execution to end",
            "workflow stop": "Cancel what a workflow has under way",
            "workflow history": "List a workflow's latest executions",
        },
        "commands.services": {
            "service list": "List services and their URLs",
            "service wait": "Wait until a service is ready, and print its URL",
            "service scale": "Change a service's number of replicas",
            "service restart": "Replace a service's replicas, one at a time",
            "service token": "Print the token that opens a service, or a link for a browser",
        },
        "commands.queries": {"query": "Run SQL over files in the workspace and in depots"},
    },
    "Your login and tools": {
        "commands.console": {
            "console": "Open the web console, signed in",
            "demo": "Look around a throwaway server with a made-up lab",
        },
        "commands.tokens": {
            "token create": "Make a token for use from another machine",
            "token list": "List tokens",
            "token revoke": "End a token",
            "login": "Use a server on another machine",
            "logout": "Go back to the server on this machine",
        },
        "commands.notifications": {
            "notify": "Show where and when you are notified",
            "notify set": "Be told of starts, ends and warnings, by email or webhook",
            "notify test": "Send yourself a notification",
        },
        "commands.shims": {"shims install": "Write sbatch, srun, squeue and Slurm's other commands in a folder"},
        "completion": {"completion": "Print the script that makes Tab complete Rota's commands"},
    },
    "People, limits and credits": {
        "commands.admin.quotas": {
            "limits": "Show your limits beside your use",
            "limits set": "Set limits for everyone, a team, a project or a user",
            "limits list": "List every limit that has been set",
            "credits": "Show the credits that pay for your runs",
            "credits grant": "Give credits to a user, team or project",
            "usage": "Report GPU hours and cost",
        },
        "commands.admin.people": {
            "user add": "Let someone use this server",
            "user list": "List the users",
            "user set": "Change a user's role, teams, account, weight or priority",
            "user remove": "Shut a user out; their history and files stay",
            "team add": "Make a team",
            "team list": "List the teams and their members",
            "team set": "Change a team's weight, priority or aliases",
            "team remove": "Remove a team",
            "project add": "Make a project",
            "project list": "List the projects",
            "project remove": "Remove a project",
            "audit": "Show who changed what",
        },
    },
    "Pools and machines": {
        "commands.admin.machines": {
            "nodes": "Show the machines and who holds each GPU",
            "server enforce": "Close the GPUs to plain logins, or open them",
            "doctor": "Say which guarantees are in force, and how to get the rest",
        },
        "commands.admin.pools": {
            "pool add": "Add a pool on a cluster or a cloud",
            "pool login": "Answer a cluster's prompts, and keep the connection open",
            "pool role": "Print the Kubernetes role that a pool needs",
            "pool remove": "Remove a pool; its history and logs stay",
            "pool list": "List the pools and their prices",
            "pool set": "Change a pool's order, prices or teams",
            "node drain": "Start nothing new on a node",
            "node resume": "Open a drained node again",
            "offers": "List the machines that cloud pools can rent, with their prices",
        },
        "commands.admin.slurm_provisioning": {
            "cluster create": "Make a Slurm cluster of machines that ssh reaches, and add it as a pool",
            "cluster status": "Show a cluster's hosts, and what is wrong with them",
            "cluster add-node": "Add compute nodes to a cluster",
            "cluster remove-node": "Drain a node, and take Slurm off it",
            "cluster restart": "Restart Slurm on every host; jobs go on",
            "cluster delete": "Take Slurm off every host; home folders and Rota's history stay",
        },
        "commands.admin.simulate": {"simulate": "Replay a trace through the planner, to compare policies or machines"},
    },
    "The server": {
        "commands.admin.server": {
            "server start": "Start the server, and return when it is ready",
            "server stop": "Stop the server; running work goes on",
            "server restart": "Stop the server and start it, which reads config.toml again",
            "server status": "Say whether the server is running, and where",
            "server run": "Run the server in the foreground",
            "personal": "Run a command on your personal server, where there is a shared one too",
        },
        "commands.admin.install": {
            "server install": "Install a shared server for everyone on this machine",
            "server prepare": "Change the machine's settings that `rota doctor` advises",
            "server upgrade": "Replace the installed release; running work goes on",
            "server uninstall": "Remove the installed server, and keep users' data",
        },
        "commands.admin.backups": {
            "backup": "Save a running server's state in one file",
            "restore": "Bring a server back from a backup",
        },
    },
}
# `rota --help` shows these first.
EVERYDAY = ("run", "submit", "shell", "ls", "why", "logs", "cancel", "top", "deploy", "ssh", "jupyter", "retire")

MODULES = {name: module for section in SECTIONS.values() for module, names in section.items() for name in names}
SUMMARIES = {name: text for section in SECTIONS.values() for each in section.values() for name, text in each.items()}


def named(arguments: list[str]) -> str | None:
    """Return the command that the arguments begin with, if any. A name of two words wins over one of one word."""
    for words in (arguments[:2], arguments[:1]):
        if (name := " ".join(words)) in SUMMARIES and name.split() == words:
            return name
    return None


def load(name: str) -> Command:
    """Import a command's module, and return its function."""
    module = __import__(f"rota.cli.{MODULES[name]}", fromlist=["_"])
    command: Command = getattr(module, name.replace(" ", "_").replace("-", "_"))
    return command


def listed_under(heading: str) -> list[str]:
    """Return the names of the commands in one section."""
    return [name for names in SECTIONS[heading].values() for name in names]
