"""PostgreSQL, which unlike a file can go away, fall silent, or be taken by another server."""

from rota.store.postgres.database import Postgres

__all__ = ["Postgres"]
