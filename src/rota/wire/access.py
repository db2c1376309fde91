"""Replies about connecting to a run: SSH keys, the gateway and notebooks."""

from typing import Annotated

from rota.wire.common import Schema, Timestamp, TypedDict


class KeyView(TypedDict):
    fingerprint: str
    algorithm: str
    name: str
    added_at: Timestamp


class GatewayView(TypedDict):
    host_key: str


class RunIdView(TypedDict):
    id: int


class NotebookView(TypedDict):
    port: Annotated[int, Schema(exclusiveMinimum=0, exclusiveMaximum=1 << 16)]  # inside the run
    token: Annotated[str, Schema(pattern="^[0-9a-f]{48}$")]
