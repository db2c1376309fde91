"""Routes that cost next to nothing until they are called."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, get_args, get_origin

from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, QueryParams
from starlette.routing import BaseRoute, compile_path
from starlette.types import Receive, Scope, Send

from rota.model.errors import BadInput, quoted


class LazyRoute(APIRoute):
    """Making every route's validators takes 7 MB and a quarter of a start, and most servers use few of them."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.path, self.endpoint, self.methods = path, endpoint, set(options["methods"])
        self._built = cache(partial(APIRoute, path, endpoint, **options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` asks for these before there is a route
            raise AttributeError(name)
        return getattr(self._built(), name)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the query parameters and the body that the route would not read, and then serve it."""
        if scope["method"] in (self.methods or ()):
            self._check_query(QueryParams(scope["query_string"]))
            if self.body_field is None and not self.dependant.request_param_name:
                self._refuse_body(Headers(scope=scope))
        await super().handle(scope, receive, send)

    @cached_property
    def _parameters(self) -> dict[str, bool]:
        """The names of its query parameters, and whether each may be repeated."""
        return dict(_query_parameters(self.dependant))

    def _check_query(self, query: QueryParams) -> None:
        for name in query:
            if name not in self._parameters:
                raise BadInput(f"There is no query parameter {quoted(name)}. {self._takes()}")
            if not self._parameters[name] and len(query.getlist(name)) > 1:
                raise BadInput(f"The query parameter {name} takes one value. Make a call for each.")

    def _refuse_body(self, headers: Headers) -> None:
        if int(headers.get("content-length", 0)) > len("null"):  # clients send `{}` or `null` for no body
            raise BadInput(f"This route reads no body. {self._takes()}")

    def _takes(self) -> str:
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


def under(prefix: str, route: BaseRoute) -> APIRoute:
    """The same route at a longer path. `include_router` would build it, and then build it again."""
    assert isinstance(route, APIRoute)
    moved = copy(route)
    moved.path = prefix + route.path
    moved.path_regex, moved.path_format, moved.param_convertors = compile_path(moved.path)
    return moved
