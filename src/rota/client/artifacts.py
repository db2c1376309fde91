"""Lists, fetches, adds and removes artifacts: the files that a run left in its outputs folder."""

import os
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from rota.client.calls import history, run_path
from rota.client.transport import Transport, Upload, segment
from rota.model import words
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.model.storage.workspaces import artifact_parts

if TYPE_CHECKING:
    from rota.wire.runs import RunView


class Listing(NamedTuple):
    files: list[dict[str, Any]]  # sorted by name; an array's by task first
    omissions: list[str]  # a sentence on each kind of thing that cannot be fetched


def chosen(transport: Transport, run: str, names: Sequence[str]) -> Listing:
    """List the artifacts that have these names or are in these folders, or all if there are no names.

    For an array, list those of its tasks that have ended, each with its `task`.
    """
    whole = transport.get(run_path(run))
    runs = sorted(_ended_tasks(transport, whole), key=itemgetter("array_index")) if whole["array"] else [whole]
    paths = {name.removeprefix("./").rstrip("/"): name for name in names}
    found: list[dict[str, Any]] = []
    omissions, seen = [], set()
    for each in runs:
        task = {"task": f"{whole['id']}_{each['array_index']}"} if whole["array"] else {}
        by_name: dict[str, dict[str, Any]] = {}
        for path in paths or [""]:
            query = {"path": quote(path, errors="surrogateescape"), "left_out": True}
            if entries := transport.call("GET", run_path(each["id"], "/artifacts"), None, query, repeatable=True):
                seen.add(path)
            by_name.update((entry["name"], entry | task) for entry in entries)
        found += (by_name[name] for name in sorted(by_name))
        if incomplete := re.search(r"Not all of its artifacts came back.*", each["reason"] or ""):
            omissions.append(f"Run {task.get('task', run)}: {incomplete[0]}")
    if missing := [name for path, name in paths.items() if path not in seen]:
        advice = omissions[0] if omissions else f"`rota artifacts {run}` lists them."
        raise NotFound(f"Run {run} has no artifact {quoted(missing[0])}. {advice}")
    return Listing([each for each in found if "left_out" not in each], [*omissions, *_left_out_notes(found)])


def listed(transport: Transport, run: str) -> list[dict[str, Any]]:
    """List one run's artifacts for the SDK, with a Python warning about any that cannot be fetched."""
    found = transport.get(run_path(run, "/artifacts"), left_out=True)
    for sentence in _left_out_notes(found):
        warnings.warn(f"Run {run}: {sentence}", stacklevel=3)
    return sorted((each for each in found if "left_out" not in each), key=itemgetter("name"))


def _left_out_notes(found: list[dict[str, Any]]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for each in found:
        if reason := each.get("left_out"):
            by_reason.setdefault(reason, []).append(quoted(posixpath.join(each.get("task", ""), each["name"])))
    for reason, names in by_reason.items():
        yield f"Left out, as {reason}: {words.listed(names, 10)}."


def read(transport: Transport, run: str, name: str) -> Iterator[bytes]:
    path = quote(name, errors="surrogateescape")
    return transport.stream("GET", run_path(run, "/artifact"), None, {"path": path})


def fetch(transport: Transport, run: str, name: str, folder: str) -> str:
    """Download an artifact into `folder`, and return its path. An existing file is replaced only by a whole one."""
    if os.name == "nt" and re.search(r"[\\:]", name):
        raise RotaError(f"No file here can be called {quoted(name)}.")
    path = os.path.join(folder, *artifact_parts(name))
    partial = os.path.join(os.path.dirname(path), f".rota-{os.urandom(4).hex()}.part")
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "xb") as file:
            file.writelines(read(transport, run, name))
        os.replace(partial, path)
    except OSError as error:
        raise RotaError(f"{quoted(path)} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
    return path


def add(transport: Transport, run: str, file: str, name: str, replace: bool) -> None:
    """Upload a file into a run's outputs, at the path `name`."""
    if not os.path.isfile(file):
        raise BadInput(f"{quoted(file)} is not a file.")
    query = {"path": quote(name, errors="surrogateescape"), "replace": replace}
    try:
        with open(file, "rb") as content:
            transport.call("PUT", f"/artifacts/{segment(run)}", Upload(content, lambda *_: None), query, replace)
    except OSError as error:
        raise BadInput(f"{quoted(file)} cannot be read: {error.strerror}.") from None


def remove(transport: Transport, run: str) -> list[str]:
    """Remove a run's artifacts, or those of an array's ended tasks. Return a sentence on each part that stays."""
    found = transport.get(run_path(run))
    ended = _ended_tasks(transport, found) if found["array"] else [found]
    paths = (run_path(each["id"], "/artifacts") for each in ended)
    notes = (transport.call("DELETE", path, None, {}, repeatable=True)["note"] for path in paths)
    return list(dict.fromkeys(filter(None, notes)))


def _ended_tasks(transport: Transport, array: "RunView") -> list["RunView"]:
    return [task for task in history(transport, array=array["id"]) if task["array_id"]]
