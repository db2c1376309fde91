"""Replies about volumes, buckets, workspaces, files, secrets, images and the server's disk."""

from rota.wire.common import Timestamp, TypedDict


class VolumeView(TypedDict):
    name: str
    pool: str
    size: int
    enforced: bool  # whether writes fail once it reaches its size
    user: str
    team: str | None
    source: str | None  # its folder or persistent volume claim; null until that is created
    runs: list[int]  # the runs that have it mounted
    monthly_cost: float
    note: str
    created_at: Timestamp | None


class BucketView(TypedDict):
    name: str
    url: str
    endpoint: str | None
    region: str | None
    teams: list[str]
    users: list[str]
    read_only: bool
    copied: bool
    key_exposed: bool


class WorkspaceView(TypedDict):
    team: str | None
    user: str | None  # set for a private workspace
    kind: str
    source: str


class EntryView(TypedDict):
    """A file or folder in a bucket or a workspace."""

    path: str
    size: int | None  # null for a folder
    modified_at: Timestamp | None


class RegistryLoginView(TypedDict):
    host: str
    username: str
    user: str | None
    team: str | None
    set_by: str
    set_at: Timestamp
    warnings: list[str]  # where it has just been set


class SecretView(TypedDict):
    name: str
    user: str | None
    team: str | None
    set_by: str
    set_at: Timestamp


class ImageView(TypedDict):
    name: str
    user: str | None
    team: str | None
    size: int
    built_by: str
    built_at: Timestamp


class BuildView(TypedDict):
    run: int | None  # null if the image is up to date
    name: str
    team: str | None  # null if the image is the caller's own


class AmountView(TypedDict):
    bytes: int
    files: int  # folders included; for volumes, the number of volumes


class RunStorageView(TypedDict):
    run: int
    logs: int  # bytes
    outputs: int


class StorageView(TypedDict):
    user: str | None  # null for what removed users and teams have left
    bytes: int  # the total, volumes included
    files: int
    logs: AmountView
    outputs: AmountView
    scratch: AmountView
    workspace: AmountView
    images: AmountView  # those that the user built last, and their build cache
    volumes: AmountView
    limit: int | None  # applies to everything but volumes
    largest_runs: list[RunStorageView]
    complete: bool  # false if a folder was too large to measure, so that the figures are too low
    measured_at: Timestamp


class RemovedLogsView(TypedDict):
    runs: int
    bytes: int
