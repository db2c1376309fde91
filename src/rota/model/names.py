"""A reservation's name, which also serves as a host name for ssh."""

import re

from rota.model.errors import BadInput, quoted

UNNAMED = "reservation"  # any number of one person's may have this


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(_[0-9]+)?", text.strip()))


def reservation_name(text: str) -> str:
    name = text.strip()
    if is_id(name):
        raise BadInput(f"{quoted(name)} would be taken for a run's id. Put a letter in it.")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise BadInput(
            f"{quoted(name)} cannot be a reservation's name. Use up to 63 letters, digits, dots, hyphens and "
            "underscores, and begin with a letter or a digit."
        )
    return name


def same_name(one: str, other: str) -> bool:
    """Compare names without regard to case, since ssh passes a host's name on in lower case."""
    return one.strip().lower() == other.strip().lower()
