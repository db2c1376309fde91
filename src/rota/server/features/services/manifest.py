"""The format of a service's manifest: the keys of a `spec`, with its replicas, ingress and health check."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from pydantic.alias_generators import to_camel

from rota.model.errors import BadInput, quoted
from rota.model.requests import Health, Kind
from rota.model.units import parse_span
from rota.model.words import format_duration
from rota.server.features.manifests.formats.documents import Document
from rota.server.features.manifests.formats.files import Format
from rota.server.features.manifests.formats.schemas import Schema, at, check, filled, parsed
from rota.server.features.manifests.formats.specs import Spec, write_spec
from rota.server.features.manifests.model import Manifest, Type
from rota.server.features.services.model import MAX_REPLICAS, Ingress, Service, Template, ingress_path

_DEFAULT_HEALTH = Health()
_DEFAULT_DRAIN = 300


def _health_path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]{0,500}", path := "/" + text.strip().removeprefix("/")) or "://" in path:
        raise BadInput(f"{quoted(text)} is not a path. Write it like /health.")
    return path


_Period = Annotated[int, parsed(parse_span), Field(ge=1)]


class _Ingress(Schema):
    enabled: bool = True
    path: Annotated[str | None, parsed(ingress_path)] = None
    strip_path: bool | None = None
    public: bool = False
    no_authentication: bool = False  # DataOS's word for public


class _Health(Schema):
    path: Annotated[str | None, parsed(_health_path)] = None
    period: _Period = _DEFAULT_HEALTH.period
    timeout: _Period = _DEFAULT_HEALTH.timeout
    failures: Annotated[int, Field(ge=1, le=1000)] = _DEFAULT_HEALTH.failures
    startup: _Period = _DEFAULT_HEALTH.startup


class ServiceBody(Spec):
    ignored = (*Spec.ignored, "title")

    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] = 1
    service_port: Annotated[int | None, Field(ge=1, le=65535)] = None
    ingress: _Ingress = _Ingress()
    health: _Health | None = None
    drain: Annotated[int, parsed(parse_span)] = _DEFAULT_DRAIN


def read(name: str, body: Any, document: Document) -> Service:
    given = check(ServiceBody, body, document, ("service",))
    if "PORT" in given.envs:
        text = "Rota sets PORT, to a port that is free for each replica. For a fixed one, use servicePort."
        raise document.error(("service", "envs", "PORT"), text)
    with at(document, ("service",)):
        request, environment = replace(given.request(name, 0), kind=Kind.SERVICE), given.environment()
    written = given.ingress
    for key in ("path", "strip_path", "public", "no_authentication"):
        if not written.enabled and getattr(written, key):
            document.warn(("service", "ingress", to_camel(key)), f"{to_camel(key)} is ignored, since enabled is false.")
    listens = written.enabled or given.service_port or given.health
    health = Health(**dict(given.health or _Health())) if listens else None
    strips = written.path is None if written.strip_path is None else written.strip_path
    public = written.public or written.no_authentication
    ingress = Ingress(written.path or f"/{name}", strips, public) if written.enabled else None
    template = Template(request, environment, health, given.service_port)
    with at(document, ("service", "replicas")):
        template.require_room_for(given.replicas)
    return Service(name, template, given.replicas, ingress, given.drain)


def check_paths(manifests: Iterable[Manifest]) -> None:
    """Refuse services that are applied together if their ingress paths overlap."""
    seen: list[tuple[Manifest, Ingress]] = []
    for manifest in manifests:
        if ingress := manifest.body.ingress:
            if other := next((each for each, theirs in seen if ingress.overlaps(theirs)), None):
                raise BadInput(
                    f"{manifest.place('ingress.path')}: its path overlaps that of {other.header}. Change one."
                )
            seen.append((manifest, ingress))


def write(service: Service) -> dict[str, Any]:
    template, ingress = service.template, service.ingress
    written: dict[str, Any] = {"enabled": bool(ingress)}
    if ingress:
        written |= {"path": ingress.path, "stripPath": ingress.strips_path, "public": ingress.public}
    implied = _DEFAULT_HEALTH if ingress or template.port else None
    return {
        "replicas": str(service.replicas),
        **filled({"servicePort": template.port and str(template.port), "ingress": written}),
        **({"health": _write_health(template.health)} if template.health and template.health != implied else {}),
        **({} if service.drain == _DEFAULT_DRAIN else {"drain": format_duration(service.drain)}),
        **write_spec(template.request, template.environment),
    }


def _write_health(health: Health) -> dict[str, Any]:
    spans = {key: format_duration(getattr(health, key)) for key in ("period", "timeout", "startup")}
    return filled({"path": health.path, **spans, "failures": str(health.failures)})


FORMATS = {Type.SERVICE: Format(read, write, ServiceBody, check_together=check_paths)}
