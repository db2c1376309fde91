"""Reads a task file into the script and the options that `rota submit` would have been given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from rota.model.arrays import Sweep, parameter_variables, variable_for
from rota.model.errors import BadInput, quoted
from rota.model.storage.secrets import NAMES_VARIABLE
from rota.model.words import listed
from rota.server.features.manifests.formats.documents import Document, read_documents
from rota.server.features.manifests.formats.schemas import Exact, Schema, Text, Variables, at, check, parsed, suggestion
from rota.server.features.manifests.formats.specs import checked_as, with_option_keys
from rota.server.features.manifests.formats.task_parameters import (
    Placeholders,
    has_secret,
    read_parameters,
    reads_arguments,
)
from rota.server.runs.submit.fields import one_line
from rota.server.runs.submit.variables import check_strings
from rota.wire.options import OPTIONS, Option

# A later attempt finds the checkout of an earlier one, with its checkpoints.
_CLONE = """\
rota_checkout="${{ROTA_WORKSPACE:-$PWD}}/checkouts/$ROTA_RUN_ID.${{ROTA_NODE_RANK:-0}}"
if [ ! -d "$rota_checkout" ]; then
  rm -rf "$rota_checkout.part"
  GIT_TERMINAL_PROMPT=0 git clone --quiet --depth=1 {branch}-- {url} "$rota_checkout.part"
  mv "$rota_checkout.part" "$rota_checkout"
fi
cd "$rota_checkout"/{folder}"""

_PREPARING = """\
set -e
trap '[[ $- != *e* ]] || echo "rota: The source or the setup failed, so run was not started." >&2' ERR"""
_PREPARED = "set +e; trap - ERR"
_MAX_WARNINGS = 5

_FOR_A_CLOUD = ("disk_space", "instance_type", "cloud", "region", "zone", "use_spot")


def _options_under(section: str) -> dict[str, Option]:
    """Return the submit options of one section of a task file, by their keys. The top level is ""."""
    places = [(option, *option.task_key.rpartition(".")) for option in OPTIONS if option.task_key]
    return {key: option for option, parent, _, key in places if parent == section}


def _at_least(text: str) -> str:
    """Drop the plus sign of SkyPilot's `4+`, which means at least 4."""
    return text.strip().removesuffix("+")


def _gigabytes(text: str) -> str:
    """Give a bare number the unit G, as SkyPilot does."""
    return re.sub(r"^[0-9.]+$", r"\g<0>G", _at_least(text))


def _accelerators(value: Any) -> Any:
    """Turn SkyPilot's {A100: 2} into A100:2."""
    return "{}:{}".format(*next(iter(value.items()))) if isinstance(value, dict) and len(value) == 1 else value


class _Keys(Schema):
    """A schema whose keys are in snake case, unlike a manifest's."""

    model_config = ConfigDict(alias_generator=str)


@with_option_keys(_options_under("resources"))
class _Resources(_Keys):
    ignored = ("fleet_name",)

    compute_provider: Text | None = None
    cpus: Annotated[Text | None, checked_as("cpus", _at_least)] = None
    memory: Annotated[Text | None, checked_as("memory", _gigabytes)] = None
    accelerators: Annotated[Text | None, checked_as("gpus"), BeforeValidator(_accelerators)] = None
    num_nodes: Annotated[Text | None, checked_as("nodes")] = None
    image_id: Annotated[Text | None, checked_as("image")] = None
    disk_space: Text | None = None
    instance_type: Text | None = None
    cloud: Text | None = None
    region: Text | None = None
    zone: Text | None = None
    use_spot: bool = False


class _Sweeps(_Keys):
    sweep_config: Annotated[dict[Text, Any], Field(min_length=1)]
    sweep_metric: Annotated[str, Field(min_length=1, max_length=100), parsed(one_line)] = "eval/loss"
    lower_is_better: bool = True


@with_option_keys(_options_under(""))
class TaskFile(_Keys):
    name: Annotated[str, parsed(one_line)]
    run: Exact
    setup: Exact = ""
    resources: _Resources = _Resources()
    minutes_requested: Annotated[Text | None, checked_as("time")] = None
    envs: Variables = {}  # noqa: RUF012
    parameters: dict[Text, Any] = {}  # noqa: RUF012
    sweeps: _Sweeps | None = None
    github_repo_url: Text | None = None
    github_repo_dir: Text | None = None
    github_repo_branch: Text | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """A task file, turned into what a submission is made of."""

    script: str
    options: dict[str, Any]  # by their names in `rota.wire.options`
    variables: dict[str, str]
    secrets: list[str]
    sweep: Sweep | None
    warnings: list[str]


def is_task_file(path: str, data: bytes) -> bool:
    return path.lower().endswith((".yaml", ".yml")) and not data.startswith(b"#!")


def read_task(file: str, data: bytes, overridden: Mapping[str, str] = {}, arguments: Sequence[str] = ()) -> Task:
    """Parse a task file.

    `overridden` holds the variables that the command line sets, which win over the file's.
    `arguments` are the words that follow the file's name there.
    """
    document = _only_document(file, data)
    given = check(TaskFile, document.value, document, (), "rota template task")
    if not given.run.strip():
        raise document.error(("run",), "run is empty. Give it the command, as in `run: python train.py`.")
    sweeps, resources = given.sweeps, given.resources
    axes = sweeps.sweep_config if sweeps else {}
    overrides = _overrides(file, given, [*given.parameters, *axes], overridden, arguments)
    parameters, grid, spellings = read_parameters(given.parameters, axes, document, overrides)
    placeholders, lines = Placeholders(parameters | grid), [_PREPARING]
    variables = parameter_variables(parameters, spellings)
    for name, value in given.envs.items():
        with at(document, ("envs", name)):
            check_strings("The value", [f"{name}={value}"])
            if name not in overridden and placeholders.are_in(value or ""):
                lines.append(f"export {_shell_name(name)}={placeholders.as_word(value or '')}")
                if has_secret(value or ""):
                    lines.append(f"{NAMES_VARIABLE}+=,{name}")
            else:
                variables[name] = value or ""
    lines += _source(given, placeholders, document)
    for key, text, then in (("setup", given.setup, _PREPARED), ("run", given.run, "")):
        with at(document, (key,)):
            check_strings(key.capitalize(), text.split("\n"))
            lines += [placeholders.in_script(text), then]
    image = resources.image_id or ""
    options = {option.name: attrgetter(option.task_key)(given) for option in OPTIONS if option.task_key}
    options["image"] = image.removeprefix("docker:") if image.startswith("docker:") else None
    ignored = [key for key in _FOR_A_CLOUD if getattr(resources, key)]
    if image and not options["image"]:
        ignored.append("image_id")
    warnings = document.warnings + [
        f"{document.place('resources', key)}: {key} is for a cloud's machines, and is ignored." for key in ignored
    ]
    for name in list(placeholders.unknown)[:_MAX_WARNINGS]:
        close = suggestion(name, list(parameters | grid), "Add it under parameters.")
        warnings.append(f"{file}: {{{{{name}}}}} is not a parameter, and is left as it is. {close}")
    sweep = Sweep(grid, sweeps.sweep_metric, sweeps.lower_is_better, parameters, spellings) if sweeps else None
    return Task("\n".join(lines), options, variables, list(placeholders.secrets), sweep, warnings)


def _only_document(file: str, data: bytes) -> Document:
    """Return the file's one document. If it is not a task, say what it looks like instead."""
    if not (documents := read_documents(file, data)):
        raise BadInput(f"{file} is empty. `rota template task` prints an example.")
    first = documents[0]
    if not isinstance(first.value, dict):
        raise first.error((), "a task must hold keys and values, starting with name and run.")
    if {"version", "type"} <= first.value.keys():
        raise first.error(("type",), "this is a manifest, and not a task. Give it to `rota apply -f`.")
    if "type" in first.value and "commands" in first.value:
        advice = "Write commands as run, and env as envs. `rota template task` prints an example."
        raise first.error(("type",), f"this is a dstack file, and Rota reads Transformer Lab's tasks. {advice}")
    if len(documents) > 1:
        raise documents[1].error((), "a second task starts here. Give each its own file.")
    return first


def _overrides(
    file: str, given: TaskFile, names: Sequence[str], variables: Mapping[str, str], arguments: Sequence[str]
) -> dict[str, str]:
    """Return the parameters that the command line sets, by `--NAME VALUE` or by `--env` of a parameter's variable."""
    by_variable, script = {variable_for(name): name for name in names}, f"{given.setup}\n{given.run}"
    found = {name: variables[variable] for variable, name in by_variable.items() if variable in variables}
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        name = by_variable.get(variable_for(option[2:])) if option.startswith("--") else None
        if name and (text := value if equals else next(words, None)) is not None and (equals or text[:2] != "--"):
            found[name] = text
        elif name and not reads_arguments(script, "[@*]"):
            raise BadInput(f"{option} needs a value, as in {option}=VALUE.")
        elif not reads_arguments(script, "[@*1-9]"):
            close = suggestion(option.lstrip("-"), list(names), f"Its parameters are: {listed(names, 10) or 'none'}.")
            raise BadInput(
                f"{file} would ignore {quoted(word)}, which is not one of its parameters. {close}\n"
                'Put options of rota before the file. To pass words to the command, add "$@" to run.'
            )
    return found


def _shell_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise BadInput(f"a shell cannot set {quoted(name)}. Name it with letters, digits and _.")
    return name


def _source(given: TaskFile, placeholders: Placeholders, document: Document) -> list[str]:
    """Return the script's lines that clone the repository. The job clones it, as its owner and within its limits."""
    if not given.github_repo_url:
        for key in ("github_repo_dir", "github_repo_branch"):
            if getattr(given, key):
                raise document.error((key,), f"{key} needs a github_repo_url. Add one, or take this out.")
        return []
    with at(document, ("github_repo_url",)):
        words = [given.github_repo_url, given.github_repo_branch or "", given.github_repo_dir or "."]
        check_strings("The source", words)
        url, branch, folder = map(placeholders.as_word, words)
    return [_CLONE.format(url=url, branch=f"--branch={branch} " if given.github_repo_branch else "", folder=folder)]
