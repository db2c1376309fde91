"""The router that subjects declare their routes on. It refuses query parameters and bodies that a route ignores."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, get_args, get_origin

from fastapi import APIRouter
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, QueryParams
from starlette.routing import BaseRoute, compile_path
from starlette.types import Receive, Scope, Send

from rota.model.errors import BadInput, quoted


def api_router(tag: str) -> APIRouter:
    """Return a router for one subject's routes. `tag` groups them in /openapi.json."""
    return APIRouter(tags=[tag], route_class=_LazyRoute)


class _LazyRoute(APIRoute):
    """A route that builds its validators at its first request.

    Building those of all routes at start-up takes 6 MB and a quarter of a second, and most servers use few routes.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.path, self.endpoint, self.methods = path, endpoint, set(options["methods"])
        self._built = cache(partial(APIRoute, path, endpoint, **options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` asks for these before there is a route
            raise AttributeError(name)
        return getattr(self._built(), name)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request, after refusing any query parameter or body that the route would not read."""
        if scope["method"] in (self.methods or ()):
            self._check_query(QueryParams(scope["query_string"]))
            if self.body_field is None and not self.dependant.request_param_name:
                self._refuse_body(Headers(scope=scope))
        await super().handle(scope, receive, send)

    @cached_property
    def _parameters(self) -> dict[str, bool]:
        """The names of the route's query parameters, and whether each may be repeated."""
        return dict(_query_parameters(self.dependant))

    def _check_query(self, query: QueryParams) -> None:
        for name in query:
            if name not in self._parameters:
                raise BadInput(f"There is no query parameter {quoted(name)}. {self._parameters_hint()}")
            if not self._parameters[name] and len(query.getlist(name)) > 1:
                raise BadInput(f"The query parameter {name} takes one value. Make a call for each.")

    def _refuse_body(self, headers: Headers) -> None:
        if int(headers.get("content-length", 0)) > len("null"):  # clients send `{}` or `null` for no body
            raise BadInput(f"This route reads no body. {self._parameters_hint()}")

    def _parameters_hint(self) -> str:
        return f"Its query parameters are: {', '.join(self._parameters)}." if self._parameters else "It takes none."


def _query_parameters(dependant: Dependant) -> Iterator[tuple[str, bool]]:
    for parameter in dependant.query_params:
        # A model stands for a parameter for each of its fields.
        fields = getattr(parameter.field_info.annotation, "model_fields", {parameter.alias: parameter.field_info})
        for name, field in fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            yield field.alias or name, any(get_origin(kind) is list for kind in kinds)
    for inner in dependant.dependencies:
        yield from _query_parameters(inner)


def with_prefix(prefix: str, route: BaseRoute) -> APIRoute:
    """Return a copy of a route under a path prefix. `include_router` would build the route twice."""
    assert isinstance(route, APIRoute)
    moved = copy(route)
    moved.path = prefix + route.path
    moved.path_regex, moved.path_format, moved.param_convertors = compile_path(moved.path)
    return moved
