"""Finds where to install from. That is always a URL, since the name `rota` on a package index is someone else's."""

import json
import re
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rota.model.errors import BadInput, quoted

_ADVICE = "Give --from a checkout, a wheel, or a URL such as git+https://HOST/rota.git."


def find(given: str | None) -> str:
    """Return the URL for a value of `--from`, or with none, the URL that this copy of Rota was installed from."""
    url = _own_origin() if given is None else _parse(given.strip())
    parts = urlsplit(url)
    if parts.scheme == "file" and not Path(path := unquote(parts.path)).exists():
        raise BadInput(f"There is nothing to install at {path}. {_ADVICE}")
    return url


def _parse(text: str) -> str:
    if re.fullmatch(r"(git\+\w+|https|file)://[^\s\[\]]+", text):
        return f"git+{text}" if re.fullmatch(r"https://.*\.git(@.+)?", text) else text
    path = Path(text).expanduser()
    if text and (path.is_file() or (path / "pyproject.toml").is_file()):
        return path.resolve().as_uri()
    raise BadInput(f"There is nothing to install at {quoted(text)}. {_ADVICE}")


def _own_origin() -> str:
    """Return where this copy came from. Installers record that (PEP 610), unless it was an index."""
    try:
        record = json.loads(metadata.distribution("rota").read_text("direct_url.json") or "null")
    except metadata.PackageNotFoundError:
        record = None
    if not record:
        raise BadInput(f"This copy of Rota does not say where it came from. {_ADVICE}")
    url: str = record["url"]
    if vcs := record.get("vcs_info"):
        # The branch or tag, and not the commit, so that an upgrade finds what is new on it.
        url = f"{vcs['vcs']}+{url}" + (f"@{vcs['requested_revision']}" if "requested_revision" in vcs else "")
    return url + (f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else "")
