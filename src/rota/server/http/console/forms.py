"""Reads and validates the fields of a form or a query string."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from rota.model.errors import BadInput, Refused, RotaError, TooLarge, quoted
from rota.model.units import parse_count
from rota.server.http.console.refusals import default_label, problem_in, without_flags

MAX_FORM = 1 << 20
_MAX_FIELDS = 5000
_SEND_AGAIN = "Nothing was saved. Send the form again to replace theirs with yours."

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Choice = TypeVar("Choice", bound=StrEnum)


class Fields:
    """The fields of a posted form or a query string, by name.

    static/fields.js adds `label:NAME` for each field, and in a form that edits something, `was:NAME` with what a
    changed field held when the person began.
    """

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
        return self.read(name, _parse_settings) or {}

    def changes(self, saved: Mapping[str, object]) -> dict[str, str]:
        """Return those of the fields in `saved` that the person changed. An emptied or unticked one is empty.

        `saved` has what the form would show if it were opened now. If someone else has changed one of the same fields
        to another value, the form is refused. If the change must wait for its turn, call this again when that comes.
        """
        now = {name: _as_text(value) for name, value in saved.items()}
        typed = {name: ",".join(self.every(name)).strip() for name in now if name in self}
        was = {name: self[f"was:{name}"] for name in typed if f"was:{name}" in self}
        if lines := {
            name: _collision(self.label(name), now[name], typed[name])
            for name in was
            if now[name].strip() not in (was[name], typed[name])
        }:
            raise Refused("\n".join([*lines.values(), _SEND_AGAIN]), saved={name: now[name] for name in lines})
        return typed

    def changed_settings(self, name: str, saved: Mapping[str, str]) -> dict[str, str]:
        """Do as `changes` does for each line of a field of NAME=VALUE lines. A line that was deleted is empty."""
        was, typed = self.settings(f"was:{name}"), self.settings(name)
        if f"was:{name}" not in self:
            return typed
        changed = {key: text for key, text in (dict.fromkeys(was, "") | typed).items() if text != was.get(key, "")}
        now = {key: saved.get(key, "") for key in changed}
        if collided := {key: now[key] for key in changed if now[key] not in (was.get(key, ""), changed[key])}:
            lines = [_collision(key, now[key], changed[key]) for key in collided]
            raise Refused("\n".join([*lines, _SEND_AGAIN]), saved={name: write_settings({**was, **collided})})
        return changed

    def count(self, name: str, most: int = (1 << 62) - 1) -> int | None:
        return self.read(name, lambda text: parse_count(text, 0, most))

    def choice(self, name: str, default: Choice) -> Choice:
        if (text := self[name] or default) not in list(type(default)):
            raise bad_field(name, f"{quoted(text)} is not one of {', '.join(type(default))}.")
        return type(default)(text)

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Parse a field, or return None if it is empty. An error names the field."""
        try:
            return parse(self[name]) if self[name] else None
        except BadInput as error:
            raise bad_field(name, str(error)) from None

    def digest(self) -> str:
        """Return a hash of what was sent, apart from what differs between tries of one action."""
        sent = sorted(item for item in self._values.items() if item[0] not in ("confirmed", "ms_since_lost_try"))
        return hashlib.sha256(ascii(sent).encode()).hexdigest()

    def label(self, name: str) -> str:
        return self[f"label:{name}"] or default_label(name)

    def reworded(self, message: str) -> str:
        """Return a service's message with this form's fields in place of flags."""
        names = (name.removeprefix("label:") for name in self._values)
        typed = " ".join(text for values in self._values.values() for text in values)
        return without_flags(message, {name: self.label(name) for name in names}, typed)

    def refusal(self, error: RotaError) -> RotaError:
        """Put an error in this form's words, and return it."""
        message = str(error)
        if isinstance(name := error.facts.get("field"), str):
            message = self.label(name) + message.removeprefix(default_label(name))
        error.args = (self.reworded(message),)
        return error


def checked(body: type[Model], /, **values: object) -> Model:
    """Validate a form's values with the model that the API uses for the same request."""
    try:
        return body.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{problem_in(first)}."
        raise bad_field(str(first["loc"][0]), problem) if first["loc"] else BadInput(problem) from None


def bad_field(name: str, problem: str) -> BadInput:
    """Return the refusal of one field. It starts with the field's label, and the page puts the cursor there."""
    return BadInput(f"{default_label(name)}: {problem}", field=name)


def write_settings(settings: Mapping[str, str]) -> str:
    """Write the text of a field that has NAME=VALUE on each line."""
    return "".join(f"{key}={text}\n" for key, text in settings.items() if text)


def _parse_settings(text: str) -> dict[str, str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if bad := next((line for line in lines if "=" not in line or line.startswith("=")), None):
        raise BadInput(f"{quoted(bad)} is not a setting. Write it like NAME=VALUE, one to a line.")
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def _as_text(value: object) -> str:
    """Return a value as a browser sends it from a field that was filled with it."""
    if isinstance(value, bool):
        return "on" if value else ""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _collision(label: str, theirs: str, yours: str) -> str:
    theirs, yours = ({"": "nothing", "on": "ticked"}.get(text) or quoted(text) for text in (theirs, yours))
    return f"{label}: someone else has changed it to {theirs} meanwhile, and you have {yours}."
