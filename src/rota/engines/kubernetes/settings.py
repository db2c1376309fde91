"""The settings of a Kubernetes pool."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest
from rota.model.pools import KEYS, Labels, Pool, Taint, is_yes
from rota.model.units import parse_count, parse_cpus, parse_size, parse_span
from rota.node.pods import TOP

T = TypeVar("T")

MOST_SLOTS = 128  # of one resource on one node

_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_NAME = "[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_KEYS = (
    "kubeconfig, context, namespace, shared, scratch, pull-secret, service-account, runtime-class, python-image, "
    "start-within, lost-after, storage-class, any-image, rdma, shape.NAME"
)
_SHAPE = "max=8,cpus=30,memory=200G,gpus=A100:4,label=pool=a100,taint=gpu=yes:NoSchedule"


class SharedFolder(NamedTuple):
    path: str
    claim: str | None  # None is the node's own folder of that path


@dataclass(frozen=True, slots=True)
class NodeShape:
    """A group of like nodes, which an autoscaler makes when pods wait for them."""

    name: str
    most: int
    millicpus: int
    memory: int
    gpus: GpuRequest
    resource: str | None  # what `gpus` counts, where that is not NVIDIA's GPUs
    labels: Labels
    taints: tuple[Taint, ...]

    @property
    def nodes(self) -> list[str]:
        """The names that stand for the group's nodes, however many exist just now."""
        return [f"{self.name}-{number}" for number in range(1, self.most + 1)]


@dataclass(frozen=True, slots=True)
class Settings:
    kubeconfig: str | None
    context: str | None
    namespace: str
    shared: tuple[SharedFolder, ...]
    scratch: str | None  # the claim that keeps shipped folders and workspaces
    pull_secrets: tuple[str, ...]
    service_account: str | None
    runtime_class: str | None
    python_image: str | None
    start_within: int
    lost_after: int
    shapes: tuple[NodeShape, ...]
    storage_class: str | None = None  # for volumes; None is the cluster's default
    any_image: bool = False  # even where an image's own groups would reach the shared folders
    rdma: tuple[tuple[str, int | None], ...] = ()  # resources for jobs on several nodes; None is a pod's fair part

    def shape_of(self, node: str) -> NodeShape | None:
        name = node.rpartition("-")[0]
        return next((shape for shape in self.shapes if shape.name == name and node in shape.nodes), None)


def read_settings(pool: Pool) -> Settings:
    unread = dict(pool.options)

    def take(key: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(unread.pop(key)) if key in unread else None
        except BadInput as error:
            raise BadInput(f"{key[:60]}: {error}") from None

    shapes = [take(key, _shape_reader(key.removeprefix("shape."))) for key in pool.options if key.startswith("shape.")]
    settings = Settings(
        kubeconfig=take("kubeconfig", _path),
        context=take("context", str),
        namespace=take("namespace", lambda text: _name(text, _LABEL)) or "rota",
        shared=take("shared", _shared) or (),
        scratch=take("scratch", _name),
        pull_secrets=take("pull-secret", lambda text: tuple(map(_name, _listed(text)))) or (),
        service_account=take("service-account", _name),
        runtime_class=take("runtime-class", _name),
        python_image=take("python-image", str),
        start_within=take("start-within", lambda text: _span(text, 1)) or 1200,
        lost_after=take("lost-after", lambda text: _span(text, 5)) or 120,
        shapes=tuple(filter(None, shapes)),
        storage_class=take("storage-class", _name),
        any_image=bool(take("any-image", is_yes)),
        rdma=take("rdma", lambda text: tuple(map(_resource_and_amount, _listed(text)))) or (),
    )
    if unread:
        raise BadInput(f"{min(unread)[:60]}: no such key. A Kubernetes pool's are {_KEYS}, image, setup, {KEYS}.")
    return settings


def _listed(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


def _name(text: str, form: str = _NAME) -> str:
    if not re.fullmatch(form, text):
        raise BadInput(f"{quoted(text)} is not a name in Kubernetes. Use lower-case letters, digits and hyphens.")
    return text


def _path(text: str) -> str:
    if not (path := PurePosixPath(text)).is_absolute() or ".." in path.parts:
        raise BadInput(f"{quoted(text)} must be a full path, from /.")
    return str(path)


def _span(text: str, least: int) -> int:
    if (seconds := parse_span(text)) < least:
        raise BadInput(f"it must be a duration of at least {least}s.")
    return seconds


def _shared(text: str) -> tuple[SharedFolder, ...]:
    folders = {}
    for typed, _, claim in (each.partition("=") for each in _listed(text)):
        if (path := _path(typed.strip())) == "/" or PurePosixPath(path).is_relative_to(TOP):
            raise BadInput(f"{path} cannot be mounted in a pod. Name the folders that jobs need, as in /home,/data.")
        folders[path] = SharedFolder(path, _name(claim.strip()) if claim else None)
    return tuple(folders.values())


def _resource_and_amount(text: str) -> tuple[str, int | None]:
    resource, equals, amount = (part.strip() for part in text.partition("="))
    if re.fullmatch("hugepages-[0-9]+[KMG]i", resource):
        return resource, parse_size(amount) if equals else None
    if not re.fullmatch(rf"{_NAME}/[A-Za-z0-9][\w.-]{{0,62}}", resource, re.ASCII):
        raise BadInput(f"{quoted(resource)} is not an extended resource. Write it like vpc.amazonaws.com/efa.")
    return resource, parse_count(amount, 1, 1000) if equals else None


def _shape_reader(name: str) -> Callable[[str], NodeShape]:
    def read(text: str) -> NodeShape:
        parts: dict[str, list[str]] = {}
        for key, _, value in (each.partition("=") for each in _listed(text)):
            parts.setdefault(key.strip(), []).append(value.strip())
        needed, optional = {"max", "cpus", "memory", "label"}, {"gpus", "resource", "taint"}
        if wrong := parts.keys() - needed - optional:
            raise BadInput(f"a shape has no {quoted(min(wrong))}. Write it like {_SHAPE}.")
        if missing := needed - parts.keys():
            raise BadInput(f"it lacks {min(missing)}=. Write it like {_SHAPE}.")
        return _shape(_name(name, "[a-z0-9][a-z0-9-]{0,49}"), parts)

    return read


def _shape(name: str, parts: Mapping[str, list[str]]) -> NodeShape:
    gpus = GpuRequest.parse(parts.get("gpus", ["0"])[-1])
    if gpus.count > MOST_SLOTS:
        raise BadInput(f"a node can have at most {MOST_SLOTS} GPUs.")
    labels = [label.partition("=") for label in parts["label"]]
    if not all(key and equals for key, equals, _ in labels):
        raise BadInput("a label needs a key and a value, as in label=pool=a100.")
    if (resource := parts.get("resource", [None])[-1]) is not None and "/" not in resource:
        raise BadInput(f"{quoted(resource)} is not an extended resource. Write it like google.com/tpu.")
    return NodeShape(
        name,
        parse_count(parts["max"][-1], 1, 5000),
        parse_cpus(parts["cpus"][-1]),
        parse_size(parts["memory"][-1]),
        gpus,
        resource,
        tuple((key, value) for key, _, value in labels),
        tuple(map(Taint.parse, parts.get("taint", ()))),
    )
