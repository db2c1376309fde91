"""Routes that cost next to nothing until they are called."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

from fastapi.routing import APIRoute
from starlette.routing import BaseRoute, compile_path


class LazyRoute(APIRoute):
    """Making every route's validators takes 7 MB and a quarter of a start, and most servers use few of them."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.path, self.endpoint, self.methods = path, endpoint, set(options["methods"])
        self._built = cache(partial(APIRoute, path, endpoint, **options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` asks for these before there is a route
            raise AttributeError(name)
        return getattr(self._built(), name)


def under(prefix: str, route: BaseRoute) -> APIRoute:
    """The same route at a longer path. `include_router` would build it, and then build it again."""
    assert isinstance(route, APIRoute)
    moved = copy(route)
    moved.path = prefix + route.path
    moved.path_regex, moved.path_format, moved.param_convertors = compile_path(moved.path)
    return moved
