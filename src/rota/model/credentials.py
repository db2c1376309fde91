"""Reads a bucket's credentials out of whatever its provider gave."""

import csv
import json
import re
from collections.abc import Iterable

from rota.model.buckets import Provider
from rota.model.errors import BadInput

# Each credential by rclone's name, and then as the providers' own tools and files spell it, in capitals with _.
SPELLINGS = {
    Provider.S3: {
        "access_key_id": ("AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID", "ACCESSKEYID", "ACCESSKEY"),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY", "SECRET_ACCESS_KEY", "SECRETACCESSKEY", "SECRETKEY"),
        "session_token": ("AWS_SESSION_TOKEN", "SESSION_TOKEN", "SESSIONTOKEN"),
    },
    Provider.AZURE: {
        "account": ("AZURE_STORAGE_ACCOUNT", "ACCOUNT", "ACCOUNTNAME"),
        "key": ("AZURE_STORAGE_KEY", "KEY", "ACCOUNTKEY"),
        "sas_url": ("AZURE_STORAGE_SAS_URL", "SAS_URL"),
    },
}


def credentials_in(provider: Provider, text: str, source: str) -> dict[str, str]:
    if provider is Provider.GCS:
        return {"service_account_credentials": text}
    names = {spelling: name for name, spellings in SPELLINGS[provider].items() for spelling in spellings}
    found: dict[str, str] = {}
    for key, value in _pairs(text):
        name = names.get(re.sub(r"\s+", "_", key.strip().upper()))
        if name and value.strip() and found.setdefault(name, value.strip()) != value.strip():
            raise BadInput(f"{source} has more than one {name}. Give a file with only this bucket's.")
    if not found:
        usual = next(iter(names))
        raise BadInput(f"{source} has no credentials for {provider}://. It needs lines like {usual}=VALUE.")
    return found


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    """From JSON, a console's CSV, a connection string, or lines of KEY=VALUE as in a profile or a .env file."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("#", ";", "```"))]
    string = r'("(?:[^"\\\0-\37]|\\["\\/]|\\u[0-9a-fA-F]{4})*")'
    if members := re.findall(rf"{string}\s*:\s*{string}", "\n".join(lines)):
        return [(json.loads(key), json.loads(value)) for key, value in members]
    for at, line in enumerate(lines):
        if separator := re.match("(?i)[^=]*?access.?key[^=]*?([,;\t])", line):
            header, *rows = csv.reader(lines[at:], delimiter=separator[1], skipinitialspace=True)
            return [pair for row in rows for pair in zip(header, row, strict=False)]
    setting = r"(?:^|;)\s*(?:(?:export|set)\s+|\$[Ee]nv:)?(\w+)\s*[=:]\s*[\"'“‘]?([^\s;\"'”’]*)"  # noqa: RUF001
    return [pair for line in lines for pair in re.findall(setting, line)]
