"""Secrets: values that a run is given as variables, and that nobody is shown."""

import re
from dataclasses import dataclass

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.limits import Scope
from rota.model.sizes import MAX_SECRET

NAMES_VARIABLE = "ROTA_SECRETS"  # tells a job's own submissions which variables to leave behind


@dataclass(frozen=True, slots=True)
class Secret:
    owner: Scope  # a user or a team
    name: str
    sealed: str  # its value, encrypted
    set_by: str
    set_at: float

    @property
    def key(self) -> tuple[str, str, str]:
        return *self.owner, self.name


def checked_secret_name(text: str) -> str:
    if "=" in text:  # what follows is left out of the message, since that is where people put the value
        raise BadInput(
            f"Give only the name, {quoted(text.partition('=')[0])}. Its value is kept by `rota secret set NAME`."
        )
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", text):
        raise BadInput(
            f"{quoted(text)} cannot be a secret's name. It is a variable's: "
            "up to 128 letters, digits and _, as in HF_TOKEN."
        )
    if text.startswith(("ROTA_", "SLURM_")):
        raise BadInput(f"{text} cannot be a secret's name, since Rota sets the variables that start that way.")
    return text


def trimmed(text: str) -> str:
    """Return a value as it is stored. One line loses the space around it; several, as in a key, stay as they are."""
    return text if "\n" in text.strip() else text.strip()


def checked_secret_value(text: str) -> bytes:
    try:
        value = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise BadInput("The value is neither text nor bytes.") from None
    if not value:
        raise BadInput("The value is empty.")
    if len(value) > MAX_SECRET:
        raise TooLarge(f"The value is larger than the limit of {MAX_SECRET >> 10}K.")
    if b"\0" in value:
        raise BadInput("The value holds a NUL character, which no variable can. Encode it first, as with base64.")
    return value
