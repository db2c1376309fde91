"""The keys that say what to run and on what. A workflow's step and a service have them in a `spec`.

They are the submit options, which task files also take.
"""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator
from pydantic.alias_generators import to_camel

from rota.model.gpus import GpuRequest
from rota.model.requests import Request
from rota.model.storage.mounts import Mount, MountKind, of_kind
from rota.model.storage.secrets import checked_secret_name
from rota.model.units import MIB, parse_cpus, parse_sized, parse_span
from rota.model.words import format_duration
from rota.server.features.manifests.formats.schemas import Exact, Schema, Some, Text, Variables, filled, parsed
from rota.server.runs.submit.fields import MAX_NODES, PARSERS, image_name, memory_size, read_mounts, read_options
from rota.server.runs.submit.variables import check_strings, job_environment
from rota.wire.options import LIST, OPTIONS, SWITCH, Option


def checked_as(option: str, tidy: Callable[[str], str] = str.strip) -> BeforeValidator:
    """Return a validator that tries the option's parser, so that a mistake is caught while its line is known.

    The value stays text, as on the command line.
    """

    def check(text: str) -> str:
        tidied = tidy(text)
        PARSERS[option].parse(tidied)
        return str(tidied)

    return parsed(check)


def with_option_keys(keys: Mapping[str, Option]) -> Callable[[type[Schema]], type[Schema]]:
    """Return a class decorator that adds each of these keys to a schema, unless the schema declares it itself."""

    def decorate(schema: type[Schema]) -> type[Schema]:
        fields: dict[str, Any] = {key: _field(each) for key, each in keys.items() if key not in schema.model_fields}
        if not fields:
            return schema
        return create_model(schema.__name__, __base__=schema, __module__=schema.__module__, **fields)

    return decorate


def _field(option: Option) -> tuple[Any, Any]:
    if option.kind == SWITCH:
        return bool, False
    if option.kind == LIST:
        return Some[Text], []
    return Annotated[Text | None, checked_as(option.name)], None


_SHELL = ("sh", "-ec")
_OPTION_KEYS = {option.name: option for option in OPTIONS if option.manifest}


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _mount(kind: MountKind) -> BeforeValidator:
    """Return a validator that keeps a mount as text, but catches a mistake while its line is known."""
    return parsed(lambda text: str(Mount.parse(kind, text)))


class _Amounts(Schema):
    cpu: Annotated[int | None, parsed(parse_cpus)] = None
    memory: Annotated[int | None, parsed(lambda text: parse_sized(text) and memory_size(text))] = None
    gpu: Annotated[Any, parsed(GpuRequest.parse)] = None

    @model_validator(mode="after")
    def _gpu_is_one_value(self) -> Self:
        if not isinstance(self.gpu, GpuRequest | None):
            raise ValueError("gpu must be a single value, such as 1 or A100:2.")
        return self


class Resources(Schema):
    requests: _Amounts = _Amounts()
    limits: _Amounts = _Amounts()

    @model_validator(mode="after")
    def _asks_within_limits(self) -> Self:
        for key in ("cpu", "memory"):
            if (most := getattr(self.limits, key)) and (getattr(self.requests, key) or 0) > most:
                raise ValueError(f"it requests more {key} than its limit. Raise the limit, or take it out.")
        asked, most = self.requests.gpu, self.limits.gpu
        if asked and most and (asked.count > most.count or asked.model not in (None, most.model)):
            raise ValueError("the gpu that it requests is not within its limit. Write the same in both, or keep one.")
        return self


class _Container(Schema):
    image: Annotated[str, parsed(image_name)]
    command: Annotated[list[Exact], BeforeValidator(_words)] = []  # noqa: RUF012
    arguments: Some[Exact] = []  # noqa: RUF012


@with_option_keys(_OPTION_KEYS)
class Spec(Schema):
    ignored: ClassVar[tuple[str, ...]] = ("logLevel",)

    compute: Text | None = None
    stack: Literal["container"] | None = None
    stack_spec: _Container | None = None
    run: Exact | None = None
    resources: Resources = Resources()
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] = 1
    time: Annotated[int, parsed(parse_span)] = 0
    envs: Variables = {}  # noqa: RUF012
    secrets: Some[Annotated[Text, parsed(lambda text: checked_secret_name(text.strip()))]] = []  # noqa: RUF012
    mounts: Some[Annotated[Text, _mount(MountKind.PATH)]] = []  # noqa: RUF012
    volumes: Some[Annotated[Text, _mount(MountKind.VOLUME)]] = []  # noqa: RUF012
    buckets: Some[Annotated[Text, _mount(MountKind.BUCKET)]] = []  # noqa: RUF012

    @model_validator(mode="after")
    def _has_one_command(self) -> Self:
        container = self.stack_spec
        if self.run and container and (container.command or container.arguments):
            raise ValueError("it has both run and a command in stackSpec. Keep one.")
        if not (self.run and self.run.strip()) and not (container and container.command):
            raise ValueError("there is nothing to run. Give it run, or a stackSpec with an image and a command.")
        if self.stack and not container:
            raise ValueError("the stack container needs a stackSpec with an image.")
        if any(re.search(r"\{\{ *secrets?\.", text or "") for text in (self.run, *self.envs.values())):
            raise ValueError("{{secret.NAME}} is for task files. List it under secrets, and read it as $NAME.")
        return self

    def request(self, name: str, retries: int) -> Request:
        """Return the run to submit. A run has one amount of each resource, so `limits` wins over `requests`."""
        container, asked, most = self.stack_spec, self.resources.requests, self.resources.limits
        words = (*container.command, *container.arguments) if container else ()
        command = words or (*_SHELL, self.run or "")
        check_strings("The command", list(command))
        return Request(
            name=name,
            command=command,
            folder="",
            image=container.image if container else None,
            gpus=most.gpu or asked.gpu or GpuRequest(),
            millicpus=most.cpu or asked.cpu,
            memory=most.memory or asked.memory,
            nodes=self.nodes,
            time=self.time or None,
            retries=retries,
            mounts=read_mounts(self.mounts, self.volumes, self.buckets),
            secrets=tuple(dict.fromkeys(self.secrets)),
            **read_options({key: getattr(self, key) for key in _OPTION_KEYS}),
        )

    def environment(self) -> dict[str, str]:
        return job_environment({}, {name: value or "" for name, value in self.envs.items()})


def write_amounts(millicpus: int | None, memory: int | None) -> dict[str, Any]:
    size = memory and (f"{memory}B" if memory % MIB else f"{memory // MIB}Mi")
    return filled({"cpu": millicpus and f"{millicpus}m", "memory": size})


def _write_options(request: Request) -> dict[str, Any]:
    written = {}
    for key in _OPTION_KEYS:
        if value := getattr(request, PARSERS[key].field):
            written[to_camel(key)] = PARSERS[key].write(value)
    return written


def write_spec(request: Request, environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the `spec` that would be read as this request."""
    command, gpus = list(request.command), request.gpus
    is_shell_line = len(command) == 3 and request.command[:2] == _SHELL and command[2].strip()
    amounts = {
        **write_amounts(request.millicpus, request.memory),
        "gpu": gpus.count and (f"{gpus.model}:{gpus.count}" if gpus.model else str(gpus.count)),
    }
    container = {"image": request.image} | ({} if is_shell_line else {"command": command[:1], "arguments": command[1:]})
    mounts = {kind: list(map(str, of_kind(kind, request.mounts))) for kind in MountKind}
    return filled(
        {
            **_write_options(request),
            "resources": filled({"requests": filled(amounts)}),
            "nodes": request.nodes > 1 and str(request.nodes),
            "time": request.time and format_duration(request.time),
            "envs": dict(sorted(environment.items() - job_environment({}, {}).items())),
            "secrets": list(request.secrets),
            "mounts": mounts[MountKind.PATH],
            "volumes": mounts[MountKind.VOLUME],
            "buckets": mounts[MountKind.BUCKET],
            "stack": request.image and "container",
            "stackSpec": filled(container),
            "run": is_shell_line and command[2],
        }
    )
