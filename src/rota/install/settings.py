"""The shared server's config.toml. Its presence is also what sends every client on the machine to that server."""

import grp
import json
import re
import tomllib
from collections.abc import Sequence
from contextlib import ExitStack

from rota.install import layout
from rota.model.errors import BadInput, quoted
from rota.model.text import decode

_FILE = layout.HOME / "config.toml"
SET_ASIDE = layout.HOME / "config.toml.uninstalled"

ServerSection = dict[str, object]


def wanted(groups: Sequence[str], listen: str | None) -> ServerSection:
    """Return the `[server]` section for these options.

    An existing file is kept as it is, so options that it would contradict are refused.
    """
    for group in groups:
        try:
            grp.getgrnam(group)
        except KeyError:
            raise BadInput(f"--group: this machine has no group {quoted(group)}.") from None
    given: ServerSection = {"shared": True, "groups": list(groups), "listen": listen}
    section = {key: value for key, value in given.items() if value}
    if kept := next((path for path in (_FILE, SET_ASIDE) if path.exists()), None):
        try:
            has = tomllib.loads(decode(kept.read_bytes())).get("server")
        except tomllib.TOMLDecodeError as error:
            raise BadInput(f"{kept} is not valid TOML: {error}.") from None
        lacks = {key: value for key, value in section.items() if not isinstance(has, dict) or has.get(key) != value}
        if lacks:
            raise BadInput(f"{kept} is kept as it is. Put {' and '.join(_lines(lacks))} under [server] there first.")
    return section


def put_in_place(section: ServerSection, undo: ExitStack) -> None:
    layout.HOME.mkdir(parents=True, exist_ok=True)
    if _FILE.exists():
        return
    if SET_ASIDE.exists():
        SET_ASIDE.rename(_FILE)
        undo.callback(set_aside)
    else:
        undo.callback(_FILE.unlink, missing_ok=True)
        _FILE.write_text("\n".join(["[server]", *_lines(section), ""]), encoding="utf-8")


def uses_postgres() -> bool:
    """Return whether the server's database is PostgreSQL.

    Before the first start only config.toml can tell. After it `postgres.id` does, even if a variable gave the URL.
    """
    texts = (decode(path.read_bytes()) for path in (_FILE, SET_ASIDE) if path.exists())
    return (layout.HOME / "postgres.id").exists() or any(
        re.search(r"^[^#\n]*postgres(ql)?://", each, re.M) for each in texts
    )


def set_aside() -> None:
    """Rename config.toml, so that people's own copies of Rota go back to their personal servers."""
    if _FILE.exists():
        _FILE.replace(SET_ASIDE)


def _lines(section: ServerSection) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in section.items()]
