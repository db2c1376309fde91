"""PostgreSQL, which unlike a file can go away, fall silent, or be taken by another server."""

from rota.server.core.store.postgres.database import Postgres

__all__ = ["Postgres"]
