"""The table of submit options, which the CLI, the SDK, the API, the console, manifests and task files all read.

To add an option:

1. Add its row to `OPTIONS` and its type to `Keywords`, both in this file.
2. Add its field to `Request`, in rota/model/requests.py.
3. Add its parser to `PARSERS`, in rota/server/runs/submit/fields.py.
4. Use the field.

Clients send a value as it was typed, and only the server parses it. `rota submit` loads this module, so it imports
nothing at run time: not even `dataclasses`, `enum` or `typing`.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Final, Literal, TypedDict

    Kind = Literal["text", "joined", "list", "variables", "switch", "yes or no"]

# The kinds of value.
TEXT: Final = "text"  # one string
JOINED: Final = "joined"  # one string; the flag may be repeated, and its values are joined with commas
LIST: Final = "list"  # a list of strings; the flag is repeated
VARIABLES: Final = "variables"  # a mapping; the flag is repeated, with KEY=VALUE
SWITCH: Final = "switch"  # off unless the flag is given
YES_OR_NO: Final = "yes or no"  # --FLAG, --no-FLAG or neither

JOB_COMMANDS = ("submit", "run", "shell")
ALL_COMMANDS = (*JOB_COMMANDS, "reserve")  # "reserve" stands for every command that makes a reservation


class Option:
    """One submit option. Its name is its field in the API and its keyword in the SDK."""

    def __init__(
        self,
        name: str,
        kind: Kind,
        metavar: str | None,
        help: str,  # noqa: A002
        *,
        flag: str = "",  # by default, made from the name
        commands: tuple[str, ...] = ALL_COMMANDS,
        sent: bool = True,  # False if the client acts on it, and the API has no such field
        description: str | None = None,  # for /openapi.json
        examples: Sequence[object] = (),  # for /openapi.json: some values, or the items of one list
        max_items: int = 1000,  # of a list
        form: bool | tuple[str, str] = False,  # see below
        manifest: bool = False,  # see below
        task_key: str | None = None,  # its key in a task file, such as "resources.cpus"
    ) -> None:
        """Describe an option.

        `form` is a label and a placeholder, from which the console makes a text field. It is True where a template of
        the console has a field written by hand.

        `manifest` gives a workflow's step and a service a key of the option's name. The keys that have another shape
        there, such as `resources`, are in rota/server/features/manifests/formats/specs.py.
        """
        self.name, self.kind, self.metavar, self.help = name, kind, metavar, help
        self.flag = flag or "--" + name.replace("_", "-")
        self.commands, self.sent = commands, sent
        self.description, self.examples, self.max_items = description, examples, max_items
        self.form, self.manifest, self.task_key = form, manifest, task_key


# In the order of `--help`.
# fmt: off
OPTIONS = (
    Option("name", TEXT, "NAME", "what to call it", form=True, task_key="name"),
    Option("gpus", TEXT, "GPUS", "for each node: 2, A100:2, 2xA100 or 3g.40gb:1 (default: none)",
           examples=["2", "A100:2", "3g.40gb:1"], form=True, task_key="resources.accelerators"),
    Option("cpus", TEXT, "N", "for each node (default: the GPUs' share of the node, or 1)",
           form=True, task_key="resources.cpus"),
    Option("memory", TEXT, "SIZE", "for each node: 512M, 32G (default: the GPUs' share of the node, or 4G)",
           examples=["32G"], form=True, task_key="resources.memory"),
    Option("time", TEXT, "DURATION", "stop it after this long: 90s, 30m, 1d12h; with one, it may start sooner",
           examples=["2h", "1-12:00:00"], form=True, task_key="minutes_requested"),
    Option("nodes", TEXT, "N", "how many machines (default: 1)", form=True, task_key="resources.num_nodes"),
    Option("pool", TEXT, "POOL", "where to run", form=True, task_key="resources.compute_provider"),
    Option("spill", TEXT, "POOL:WAIT", "move it to that pool once it has waited so long for room, as in aws:30m",
           description="Where it may go after waiting so long.", examples=["aws:30m"]),
    Option("compute", TEXT, "COMPUTE", "the choice of nodes to run on; see `rota get -t compute`", manifest=True),
    Option("image", TEXT, "IMAGE", "the container image to run it in, where the pool can",
           form=True, task_key="resources.image_id"),
    Option("team", TEXT, "TEAM", "whose limits and credits to use (default: your first)", form=True, manifest=True),
    Option("project", TEXT, "PROJECT", "the project that it is for", form=True, manifest=True),
    Option("array", TEXT, "INDICES", "one task for each index: 0-9, 1,3,5, or 0-99%4 for four at once",
           commands=JOB_COMMANDS, examples=["0-9%2"], form=True),
    Option("retries", TEXT, "N", "run it again up to N times if it fails", commands=JOB_COMMANDS),
    Option("after", JOINED, "ID", "wait for this run to complete", examples=["1041", "afterany:1041:1042"]),
    Option("env", VARIABLES, "KEY=VALUE", "set a variable"),
    Option("mounts", LIST, "HOST:PATH[:ro]", "see a folder of the machine at PATH",
           flag="--mount", examples=["/srv/imagenet:/data:ro"]),
    Option("volumes", LIST, "NAME:PATH[:ro]", "attach a volume; see `rota volume`",
           flag="--volume", examples=["cache:/cache"], form=("Volumes", "Like cache:/cache")),
    Option("buckets", LIST, "NAME:PATH[:ro]", "see a bucket at PATH; see `rota bucket`",
           flag="--bucket", examples=["results:/results"], form=("Buckets", "Like results:/results")),
    Option("secrets", LIST, "NAME", "set the variable NAME to a secret; see `rota secret`",
           flag="--secret", examples=["HF_TOKEN"], max_items=100, form=("Secrets", "Like HF_TOKEN")),
    Option("publish", LIST, "PORT", "open one of its ports to everyone",
           description="Ports to open to everyone.", examples=[6006], max_items=100,
           form=("Ports open to everyone", "Like 6006")),
    Option("preemptible", SWITCH, None, "borrow idle GPUs beyond your limit, and be requeued when they are needed"),
    Option("hold", SWITCH, None, "do not start it until `rota release`", commands=("submit",)),
    Option("key", TEXT, "KEY", "submitting again with the same key gives the same run", form=True),
    Option("ship", YES_OR_NO, None, "run in a copy of this folder, or never (default: where the pool cannot see it)",
           commands=JOB_COMMANDS, sent=False),
)
# fmt: on
BY_NAME = {option.name: option for option in OPTIONS}

if TYPE_CHECKING:

    class Keywords(TypedDict, total=False):
        """The options' types in the SDK, for type checkers, which cannot read a table. A test compares the two."""

        name: str
        gpus: int | str
        cpus: float | str
        memory: int | str
        time: int | str
        nodes: int
        pool: str
        spill: str
        compute: str
        image: str
        team: str
        project: str
        array: str
        retries: int
        # `after` takes the SDK's own runs, so the SDK declares it.
        env: Mapping[str, str]
        mounts: Sequence[str]
        volumes: Sequence[str]
        buckets: Sequence[str]
        secrets: Sequence[str]
        publish: Sequence[int]
        preemptible: bool
        hold: bool
        key: str
        ship: bool
