"""PostgreSQL, which unlike a file can go down, stop answering, or be taken over by another server."""

from rota.server.core.store.postgres.database import Postgres

__all__ = ["Postgres"]
