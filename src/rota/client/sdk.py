"""The Python SDK: `rota.Client`."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote

from rota.client import artifacts, calls, images
from rota.client.addresses import Address
from rota.client.files import Files, Place, copy
from rota.client.transport import Transport, segment
from rota.client.values import (
    Artifact,
    Bucket,
    Check,
    Credits,
    Entry,
    Image,
    Limit,
    Node,
    RegistryLogin,
    Run,
    Sample,
    Secret,
    Storage,
    Usage,
    Volume,
)
from rota.model.errors import BadInput
from rota.model.sizes import MAX_BATCH
from rota.model.storage.registries import registry_host
from rota.model.storage.secrets import checked_secret_name
from rota.model.storage.volumes import volume_name
from rota.wire.options import BY_NAME

if TYPE_CHECKING:
    from rota.wire.options import Keywords
else:
    Keywords = TypedDict("Keywords", dict.fromkeys(BY_NAME, Any), total=False)

RunId = Run | int | str
StrPath = str | os.PathLike[str]

_BATCH = MAX_BATCH // 4  # so that one request can hold a large environment for each job


class Options(Keywords, total=False):
    """The options of `rota submit`, in the same forms. A bare number is MiB of memory, or minutes of time."""

    script: StrPath
    after: RunId | Sequence[RunId]
    folder: StrPath


class Job(Options, total=False):
    command: Sequence[StrPath]


class BucketOptions(TypedDict, total=False):
    """The options of `rota bucket add`.

    Credentials have rclone's names, such as `access_key_id` and `secret_access_key`.
    """

    credentials: dict[str, str]
    endpoint: str
    region: str
    teams: Sequence[str]
    users: Sequence[str]
    read_only: bool
    copied: bool
    key_exposed: bool
    replace: bool
    check: bool


class Whose(TypedDict, total=False):
    """The team and project that decide which workspaces the stores `workspace` and `team` refer to."""

    team: str
    project: str


class Client:
    """A connection to a Rota server. With no arguments it finds the server as the `rota` command does.

    Give each thread its own. Calls raise the errors of `rota.model.errors`.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, home: StrPath | None = None) -> None:
        given = Address(home=os.fspath(home) if home else None, url=url, token=token)
        self._transport = Transport(given if url or home else None)
        self._transport.address.token = given.token or self._transport.address.token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(self, command: Sequence[StrPath] = (), **options: Unpack[Options]) -> Run:
        """Queue a command, or with `script`, a copy of that file with `command` as its arguments."""
        body = _submission(calls.context(self._transport), {"command": command, **options})
        return _submitted(calls.submit(self._transport, "/runs", body))

    def submit_many(self, jobs: Iterable[Job]) -> list[Run]:
        """Queue many jobs, much faster than one at a time. Each batch of 250 is accepted or refused as a whole."""
        context, rest, runs = calls.context(self._transport), iter(jobs), []
        while batch := [_submission(context, job) for job in islice(rest, _BATCH)]:
            runs += calls.submit(self._transport, "/runs/batch", batch)
        for text in dict.fromkeys(text for run in runs for text in run["warnings"]):
            warnings.warn(text, stacklevel=2)
        return list(map(Run.from_json, runs))

    def get(self, run: RunId) -> Run:
        return Run.from_json(self._transport.get(_path(run)))

    def runs(self, *, user: str | None = None) -> list[Run]:
        """Return the runs that have not ended, oldest first."""
        return list(map(Run.from_json, self._transport.get("/runs", user=user)["runs"]))

    def history(self, *, user: str | None = None, array: int | None = None) -> Iterator[Run]:
        """Yield ended runs, newest first."""
        return map(Run.from_json, calls.history(self._transport, user=user, array=array))

    def search(
        self,
        runs: Iterable[RunId] = (),
        *,
        user: str | None = None,
        name: str | None = None,
        pool: str | None = None,
        team: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Run]:
        """Return the live and ended runs that match every filter, oldest first. An array comes with its tasks."""
        values = {"users": user, "names": name, "pools": pool, "teams": team}
        wanted: dict[str, Any] = {key: [value] for key, value in values.items() if value is not None}
        wanted |= {key: _utc_text(at) for key, at in (("since", since), ("until", until)) if at}
        return list(map(Run.from_json, calls.search(self._transport, list(map(_id, runs)), utc_offset=0, **wanted)))

    def wait(self, run: RunId, timeout: float | None = None) -> Run:
        """Return the run once it has ended, in any state. Raise TimeoutError after `timeout` seconds."""
        found = Run.from_json(calls.wait(self._transport, _id(run), timeout))
        if not found.state.ended:
            raise TimeoutError(f"Run {found.id} is still {found.state}. {found.reason}")
        return found

    def logs(self, run: RunId, *, follow: bool = False, attempt: int | None = None) -> Iterator[bytes]:
        """Yield a run's output in chunks, over a connection of its own."""
        transport = Transport(self._transport.address)
        try:
            yield from calls.logs(transport, _id(run), follow, attempt)
        finally:
            transport.close()

    def metrics(self, run: RunId, points: int = 100_000) -> dict[str, Any]:
        """Return what a run has reported, as `rota metrics --json` does, with at most `points` of each metric."""
        return dict(self._transport.get(_path(run, "/metrics"), points=points))

    def sweep(self, run: RunId) -> dict[str, Any]:
        """Return a sweep's `trials` and the `best`, as `rota sweep --json` does."""
        return dict(self._transport.get(_path(run, "/trials")))

    def fetch(self, run: RunId, to: StrPath | None = None) -> list[str]:
        """Fetch the outputs of one run or task with an uploaded folder, as `rota fetch` does. Return their names."""
        from rota.client import uploads

        return uploads.fetch(self._transport, self._transport.get(_path(run)), os.fspath(to) if to else None).files

    def cancel(self, run: RunId, *, force: bool = False) -> Run:
        return Run.from_json(self._transport.post(_path(run, "/cancel"), repeatable=True, force=force))

    def change(
        self,
        run: RunId,
        *,
        name: str | None = None,
        comment: str | None = None,
        time: int | str | None = None,
        at_once: int | None = None,
        after: str | None = None,
        begin: datetime | None = None,
    ) -> Run:
        """Change a run that has not ended.

        `time` may be relative, as in `+30m`. `at_once` caps an array's running tasks, and 0 removes the cap. An empty
        `after` removes the dependencies.
        """
        body = {"name": name, "comment": comment, "time": time, "at_once": at_once, "after": after, "utc_offset": 0}
        body["begin"] = _utc_text(begin) if begin else None
        return Run.from_json(self._transport.call("PATCH", _path(run), body, {}, repeatable=False))

    def hold(self, run: RunId) -> Run:
        return Run.from_json(self._transport.post(_path(run, "/hold"), repeatable=True))

    def release(self, run: RunId) -> Run:
        return Run.from_json(self._transport.post(_path(run, "/release"), repeatable=True))

    def requeue(self, run: RunId, *, hold: bool = False) -> Run:
        return Run.from_json(self._transport.post(_path(run, "/requeue"), hold=hold))

    def signal(self, run: RunId, number: int, target: Literal["all", "batch", "steps"] = "all") -> None:
        """Send a signal to a run.

        The target `batch` is its first process alone, and `steps` is all that srun has started.
        """
        self._transport.post(_path(run, "/signal"), number=int(number), target=target)

    def query(self, sql: str, *, cluster: str | None = None) -> list[dict[str, Any]]:
        """Run SQL, and return all its rows in memory. `rota query` streams them instead."""
        return list(json.loads(b"".join(calls.query(self._transport, sql, cluster, "json", _warn_of_query))))

    def artifacts(self, run: RunId) -> list[Artifact]:
        """List the files in a run's outputs folder."""
        return list(map(Artifact.from_json, artifacts.listed(self._transport, _id(run))))

    def read_artifact(self, run: RunId, name: str) -> Iterator[bytes]:
        """Yield an artifact's content in chunks, over a connection of its own."""
        transport = Transport(self._transport.address)
        try:
            yield from artifacts.read(transport, _id(run), name)
        finally:
            transport.close()

    def add_artifact(
        self, run: RunId, file: str | os.PathLike[str], name: str | None = None, *, replace: bool = False
    ) -> None:
        """Upload a file into a run's outputs. `name` is its path there, by default the file's own name."""
        artifacts.add(self._transport, _id(run), os.fspath(file), name or os.path.basename(file), replace)

    def remove_artifacts(self, run: RunId) -> list[str]:
        """Remove an ended run's or an array's outputs, without asking. Return a sentence on each part that stays."""
        return artifacts.remove(self._transport, _id(run))

    def storage(self, *, user: str | None = None) -> list[Storage]:
        """Return your use of the server's disk. An admin who names no user gets everyone's, largest first."""
        return list(map(Storage.from_json, self._transport.get("/storage", user=user)))

    def remove_log(self, run: RunId) -> int:
        """Remove an ended run's or an array's logs and metrics, without asking. Return the bytes that were freed."""
        return calls.remove_log(self._transport, _id(run))["bytes"]

    def remove_logs(self, *, older_than: str | None = None, user: str | None = None) -> int:
        """Do `remove_log` for all your ended runs, or those that ended longer ago than a duration such as `30d`."""
        return calls.remove_logs(self._transport, user, older_than)["bytes"]

    def images(self) -> list[Image]:
        """List your images and your teams'."""
        return list(map(Image.from_json, self._transport.get("/images")))

    def build_image(
        self,
        name: str,
        dockerfile: str,
        context: StrPath | None = None,
        *,
        arguments: Mapping[str, str] | None = None,
        team: str | None = None,
        afresh: bool = False,
        cpus: float | None = None,
        memory: str | None = None,
        time: str | None = None,
    ) -> Run | None:
        """Queue the build of an image from a Dockerfile's text. Return its run, or None if the image is up to date.

        COPY takes its files from the folder `context`.
        """
        values = None if arguments is None else [f"{key}={value}" for key, value in arguments.items()]
        options = {"team": team, "afresh": afresh, "cpus": cpus and str(cpus), "memory": memory, "time": time}
        folder = None if context is None else Path(context)
        run = images.submit_build(self._transport, name, dockerfile, folder, arguments=values, **options)["run"]
        return self.get(run) if run else None

    def remove_build_cache(self, *, user: str | None = None) -> None:
        self._transport.delete("/build-cache", user=user)

    def registry_logins(self) -> list[RegistryLogin]:
        """List logins at image registries, without their passwords."""
        return list(map(RegistryLogin.from_json, self._transport.get("/registries")))

    def registry_login(self, host: str, username: str, password: str, *, team: str | None = None) -> RegistryLogin:
        """Store a login with which private images are pulled, unless the registry refuses it."""
        path, body = f"/registries/{registry_host(host)}", {"username": username, "password": password, "team": team}
        return RegistryLogin.from_json(self._transport.call("PUT", path, body, {}, repeatable=True))

    def registry_logout(self, host: str, *, team: str | None = None, user: str | None = None) -> None:
        """Remove a login at an image registry."""
        self._transport.delete(f"/registries/{registry_host(host)}", team=team, user=user)

    def secrets(self) -> list[Secret]:
        """List secrets, without their values."""
        return list(map(Secret.from_json, self._transport.get("/secrets")))

    def set_secret(self, name: str, value: str, *, team: str | None = None, replace: bool = True) -> Secret:
        """Store a secret, exactly as it is given. Without `replace`, one that is there already is refused."""
        path, body = f"/secrets/{checked_secret_name(name)}", {"value": value, "team": team, "replace": replace}
        return Secret.from_json(self._transport.call("PUT", path, body, {}, repeatable=True))

    def remove_secret(
        self, name: str, *, team: str | None = None, user: str | None = None, confirmed: bool = False
    ) -> None:
        """Remove a secret. One that a workflow or a service names needs `confirmed`."""
        self._transport.delete(f"/secrets/{checked_secret_name(name)}", team=team, user=user, confirmed=confirmed)

    def buckets(self) -> list[Bucket]:
        return list(map(Bucket.from_json, self._transport.get("/buckets")))

    def add_bucket(self, name: str, url: str, **options: Unpack[BucketOptions]) -> Bucket:
        return Bucket.from_json(self._transport.post("/buckets", {"name": name, "url": url, **options}))

    def remove_bucket(self, name: str, *, confirmed: bool = False) -> None:
        """Remove a bucket from Rota, and leave its objects. One that a workflow or service names needs `confirmed`."""
        self._transport.delete(f"/buckets/{segment(name)}", confirmed=confirmed)

    def files(self, place: str = "workspace:", *, recursive: bool = False, **whose: Unpack[Whose]) -> list[Entry]:
        """List what is in STORE:PATH, with paths relative to it."""
        with closing(Files(self._transport.address)) as files:
            found = map(Entry.from_json, files.entries(Place.require(place, **whose), recursive))
            return sorted(found, key=lambda entry: entry.path)

    def copy(self, source: StrPath, target: StrPath, **whose: Unpack[Whose]) -> None:
        """Copy files as `rota cp` does. One side is STORE:PATH."""
        with closing(Files(self._transport.address)) as files:
            copy(files, [os.fspath(source)], os.fspath(target), **whose)

    def remove_files(self, place: str, *, recursive: bool = False, **whose: Unpack[Whose]) -> None:
        with closing(Files(self._transport.address)) as files:
            files.remove(Place.require(place, **whose), recursive)

    def volumes(self) -> list[Volume]:
        return list(map(Volume.from_json, self._transport.get("/volumes")))

    def create_volume(self, name: str, size: str, *, pool: str | None = None, team: str | None = None) -> Volume:
        body = {"name": name, "size": size, "pool": pool, "team": team}
        return Volume.from_json(self._transport.post("/volumes", body))

    def resize_volume(self, name: str, size: str) -> Volume:
        return Volume.from_json(self._transport.patch(f"/volumes/{quote(volume_name(name))}", {"size": size}))

    def remove_volume(self, name: str, *, confirmed: bool = False) -> None:
        """Remove a volume and its data. One that a workflow or a service names needs `confirmed`."""
        self._transport.delete(f"/volumes/{quote(volume_name(name))}", confirmed=confirmed)

    def reserve(self, **options: Unpack[Options]) -> Run:
        """Queue a reservation. `start` waits for it."""
        if unused := [name for name in ("folder", "ship") if options.get(name)]:
            raise BadInput(f"A reservation starts in its owner's home, so it takes no {unused[0]}.")
        body = _submission(calls.context(self._transport), {"command": (), **options}) | {"kind": "reservation"}
        return _submitted(calls.submit(self._transport, "/runs", body))

    def start(self, run: RunId, timeout: float = 60) -> Run:
        """Start a reservation if it is stopped, and wait for it for `timeout` seconds, at most 300.

        It is still pending if there was no free capacity in that time.
        """
        started = calls.reservation_action(self._transport, _id(run), "start")
        return Run.from_json(self._transport.get(calls.reservation_path(started["id"]), wait=timeout))

    def stop(self, run: RunId) -> Run:
        return Run.from_json(calls.reservation_action(self._transport, _id(run), "stop"))

    def retire(self, run: RunId) -> Run:
        """End a reservation, even a running one, and remove its container."""
        return Run.from_json(calls.remove_reservation(self._transport, _id(run), force=True))

    def keep_alive(self, run: RunId, duration: str) -> Run:
        """Keep a reservation from being stopped as idle for a duration such as `2h`."""
        return Run.from_json(calls.reservation_action(self._transport, _id(run), "keep-alive", duration=duration))

    def samples(self, run: RunId) -> list[Sample]:
        """Return a run's resource use over its life, oldest first."""
        return list(map(Sample.from_json, self._transport.get(_path(run, "/samples"))))

    def nodes(self) -> list[Node]:
        return list(map(Node.from_json, self._transport.get("/nodes")))

    def limits(self, *, user: str | None = None) -> list[Limit]:
        return list(map(Limit.from_json, self._transport.get("/limits", user=user)))

    def credits(self, *, user: str | None = None, team: str | None = None, project: str | None = None) -> Credits:
        return Credits.from_json(self._transport.get("/credits", user=user, team=team, project=project))

    def usage(self, by: Iterable[str] = ("user",), *, month: str | None = None) -> list[Usage]:
        return list(map(Usage.from_json, self._transport.get("/usage", by=list(by), month=month)))

    def doctor(self) -> list[Check]:
        return list(map(Check.from_json, self._transport.get("/doctor")))

    def test_pool(self, pool: str | None = None, *, wait: float | None = None, rent: bool = False) -> dict[str, Any]:
        """Prove a pool with small real jobs, as `rota doctor --test --json` does. A cloud pool needs `rent`."""
        from rota.client.pool_test.run import PoolTest

        return dict(PoolTest(self._transport, pool, wait).run(rent))


def _submitted(answer: Mapping[str, Any]) -> Run:
    """Return the submitted run, and raise a Python warning for each ignored option."""
    for text in answer["warnings"]:
        warnings.warn(text, stacklevel=3)
    return Run.from_json(answer["run"])


def _warn_of_query(note: str) -> None:
    if not note.startswith("Waiting for your query engine"):
        warnings.warn(note, stacklevel=4)


def _id(run: RunId) -> str:
    if isinstance(run, list | tuple | set):
        raise BadInput("This takes one run. Call it for each, as in `for run in runs: client.wait(run)`.")
    return str(run.id if isinstance(run, Run) else run)


def _path(run: RunId, action: str = "") -> str:
    return calls.run_path(_id(run), action)


def _utc_text(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%S}"


def _submission(context: Mapping[str, Any], job: Job) -> dict[str, Any]:
    if not isinstance(job, Mapping):
        raise BadInput('Each job is a dict, as in {"command": ["python", "train.py"], "gpus": 1}.')
    command = job.get("command", ())
    if isinstance(command, str):
        raise BadInput('A command is a list of words, as in ["python", "train.py"].')
    body = {"key": calls.new_key(), **context, **job, "command": [str(word) for word in command]}
    if script := job.get("script"):
        body["script"] = calls.script_file(os.fspath(script))
    if folder := job.get("folder"):
        body["folder"] = os.path.abspath(folder) if "folder" in context else os.fspath(folder)
    if (after := job.get("after")) is not None:
        body["after"] = ",".join(map(_id, [after] if isinstance(after, RunId) else after)) or None
    if "env" in job:
        body["env"] = dict(job["env"])
    return body
