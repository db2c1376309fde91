"""Reads config.toml, and says where it is wrong."""

import difflib
import os
import re
import tomllib
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rota.model.errors import BadInput, quoted
from rota.model.text import decode
from rota.server.config.sections import PLACES, Config

_MAX_FILE = 1 << 20


def read_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except FileNotFoundError:
        return Config()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_FILE:
        raise BadInput(f"{path} is larger than the limit of 1M.")
    text = decode(data)
    try:
        return Config.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise BadInput(_describe(path, text, error.errors()[0])) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error!s:.300}.{_hint(text, str(error))}") from None


def _hint(text: str, complaint: str) -> str:
    if "\xa0" in text:
        return " It has a no-break space, as pasted text can. Type that line again."
    if "\n```" in f"\n{text}":
        return " It has a Markdown fence. Take out the lines of backticks."
    if "overwrite" in complaint:
        return " That setting is there twice."
    if "value" in complaint or "newline" in complaint:
        return ' Text needs straight quotes, as in memory = "32G".'
    return ""


def database_url(path: Path, config: Config) -> str | None:
    """Return the URL of the PostgreSQL database, or None for SQLite.

    It takes ROTA_DATABASE_URL out of the environment, so that no program that the server starts has the password.
    """
    if url := os.environ.pop("ROTA_DATABASE_URL", "").strip():
        return url
    if not config.server.database:
        return None
    url = config.server.database.get_secret_value().strip()
    if config.server.shared and re.search("://[^/@]*:.*@|password=", url) and path.stat().st_mode & 0o004:
        raise BadInput(f"{path} holds the database's password, and everyone can read it. Run `chmod 600 {path}`.")
    return url


def has_changed(path: Path, config: Config) -> bool:
    """Return whether the file no longer says what `config` does."""
    try:
        return read_config(path) != config
    except BadInput:
        return True


def _describe(path: Path, text: str, error: ErrorDetails) -> str:
    keys = [part for part in error["loc"] if isinstance(part, str)]
    lines = [number for number, line in enumerate(text.split("\n"), 1) if _sets(line, keys[-1])]
    where = f"{path}, line {lines[0]}" if lines else str(path)
    if error["type"] == "extra_forbidden":
        return f"{where}: there is no setting {quoted('.'.join(keys))}. {_suggest(keys[-1])}"
    return f"{where}: {'.'.join(keys)}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."


def _sets(line: str, key: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(key)}\"? *[=\]]", line.partition("#")[0]))


def _suggest(key: str) -> str:
    known = {name: f"{name} in {place}" for place, section in PLACES.items() for name in section.model_fields}
    known |= {name: f"[{name}]" for name in Config.model_fields}
    known |= {"client_secret": known["secret_file"], "sso": known["sign_on"], "oidc": known["sign_on"]}
    close = difflib.get_close_matches(key.lower(), known, 1)
    return f"Did you mean {known[close[0]]}?" if close else "See docs/reference/configuration.md."
