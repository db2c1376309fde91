"""What the shapes of all subjects are built from, and the replies that several subjects share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

if TYPE_CHECKING:
    from typing import TypedDict as TypedDict
else:
    try:
        # Before Python 3.12, pydantic accepts only this TypedDict. It is installed wherever pydantic is.
        from typing_extensions import TypedDict
    except ImportError:
        from typing import TypedDict

Timestamp = Annotated[str, "ISO 8601, in UTC"]  # the SDK turns it into a datetime


class Schema:
    """An annotation that adds JSON Schema keywords to a field in `/openapi.json`."""

    def __init__(self, **keywords: object) -> None:
        self._keywords = keywords

    def __get_pydantic_json_schema__(self, field: object, describe: Callable[[object], dict[str, Any]]) -> object:
        return describe(field) | self._keywords


class ErrorView(TypedDict):
    error: str  # the code of a class in rota.model.errors
    message: str


class NoteView(TypedDict):
    """The reply to a removal. The note says which files remain, and where."""

    note: str


class WarningsView(TypedDict):
    """The reply to a change that has nothing to show but its warnings."""

    warnings: list[str]
