"""Fetches and removes what a run left in its outputs folder."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any
from urllib.parse import quote

from rota.client.calls import history, run_path
from rota.client.transport import Transport
from rota.model.errors import NotFound, RotaError, quoted
from rota.model.workspaces import artifact_parts


def chosen(transport: Transport, run: str, names: Sequence[str]) -> list[dict[str, Any]]:
    """The files that have those names or are in those folders. With no names, all.

    An array's are those of its tasks that have ended, each with its `task`.
    """
    found: list[dict[str, Any]]
    if (whole := transport.get(run_path(run)))["array"]:
        tasks = sorted(_ended_tasks(transport, whole), key=itemgetter("array_index"))
        labels = (f"{whole['id']}_{task['array_index']}" for task in tasks)
        found = [each | {"task": task} for task in labels for each in transport.get(run_path(task, "/artifacts"))]
    else:
        found = transport.get(run_path(run, "/artifacts"))
    folders = tuple(f"{name.removeprefix('./').rstrip('/')}/" for name in names)
    for name, folder in zip(names, folders, strict=True):
        if not any(f"{each['name']}/".startswith(folder) for each in found):
            raise NotFound(f"Run {run} has no artifact {quoted(name)}. `rota artifacts {run}` lists them.")
    return [each for each in found if not names or f"{each['name']}/".startswith(folders)]


def read(transport: Transport, run: str, name: str) -> Iterator[bytes]:
    path = quote(name, errors="surrogateescape")
    return transport.stream("GET", run_path(run, "/artifact"), None, {"path": path})


def fetch(transport: Transport, run: str, name: str, folder: str) -> str:
    """It replaces a file of its name only once it is whole. Gives its path."""
    if os.name == "nt" and re.search(r"[\\:]", name):
        raise RotaError(f"No file here can be called {quoted(name)}.")
    path = os.path.join(folder, *artifact_parts(name))
    draft = os.path.join(os.path.dirname(path), f".rota-{os.urandom(4).hex()}.part")
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "xb") as file:
            file.writelines(read(transport, run, name))
        os.replace(draft, path)
    except OSError as error:
        raise RotaError(f"{quoted(path)} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return path


def remove(transport: Transport, run: str) -> list[str]:
    """All of them, and an array's are those of its tasks that have ended. Gives a sentence on each part that stays."""
    found = transport.get(run_path(run))
    ended = _ended_tasks(transport, found) if found["array"] else [found]
    paths = (run_path(each["id"], "/artifacts") for each in ended)
    notes = (transport.call("DELETE", path, None, {}, repeatable=True)["note"] for path in paths)
    return list(dict.fromkeys(filter(None, notes)))


def _ended_tasks(transport: Transport, array: dict[str, Any]) -> list[dict[str, Any]]:
    return [task for task in history(transport, array=array["id"]) if task["array_id"]]
