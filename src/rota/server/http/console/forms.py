"""Reads and validates the fields of a form or a query string."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.units import parse_count

MAX_FORM = 1 << 20
_MAX_FIELDS = 5000

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Choice = TypeVar("Choice", bound=StrEnum)


class Fields:
    """The fields of a posted form or a query string, by name."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._values: dict[str, list[str]] = {}
        for name, value in pairs:
            self._values.setdefault(name, []).append(value.replace("\r\n", "\n"))

    @classmethod
    async def posted(cls, request: Request) -> "Fields":
        if int(request.headers.get("content-length", 0)) > MAX_FORM:
            raise TooLarge("The form is larger than the limit of 1M.")
        try:
            return cls(parse_qsl((await request.body()).decode(), keep_blank_values=True, max_num_fields=_MAX_FIELDS))
        except ValueError:
            raise BadInput("The form cannot be read. Reload the page, and send it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> str:
        """Return a field without the spaces that come with pasting, or an empty string if it was not sent."""
        return self.exact(name).strip()

    def exact(self, name: str) -> str:
        return self._values.get(name, [""])[0]

    def every(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def given(self, *names: str) -> dict[str, str]:
        """Return those of the named fields that were filled in."""
        return {name: self[name] for name in names if self[name]}

    def settings(self, name: str) -> dict[str, str]:
        """Parse a field that has NAME=VALUE on each line."""
        lines = [line.strip() for line in self[name].split("\n") if line.strip()]
        if bad := next((line for line in lines if "=" not in line or line.startswith("=")), None):
            raise BadInput(f"{_label(name)}: {quoted(bad)} is not a setting. Write it like NAME=VALUE, one to a line.")
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}

    def count(self, name: str, most: int = (1 << 62) - 1) -> int | None:
        return self.read(name, lambda text: parse_count(text, 0, most))

    def choice(self, name: str, default: Choice) -> Choice:
        if (text := self[name] or default) not in list(type(default)):
            raise BadInput(f"{_label(name)}: {quoted(text)} is not one of {', '.join(type(default))}.")
        return type(default)(text)

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Parse a field, or return None if it is empty. An error names the field."""
        try:
            return parse(self[name]) if self[name] else None
        except BadInput as error:
            raise BadInput(f"{_label(name)}: {error}") from None


def checked(body: type[Model], /, **values: object) -> Model:
    """Validate a form's values with the model that the API uses for the same request."""
    try:
        return body.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "it must be filled in" if first["type"] in ("missing", "string_too_short") else first["msg"]
        raise BadInput(f"{_label(str(first['loc'][0]))}: {problem}.") from None


def _label(name: str) -> str:
    return name.replace("_", " ").capitalize()
