"""Connections to PostgreSQL. Each has a timeout, and no message shows the URL, which may have a password."""

import math
import re
import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import Engine, create_engine

from rota.model.errors import BadInput

T = TypeVar("T")

# With an @ anywhere else, libpq would take part of the password for a host or a port, and quote it in its errors.
_URL = re.compile(r"postgres(?:ql)?://(?:[^@/]*@)?[^@]*")

# Each end drops a peer that has vanished. That is what frees the lock of a server whose machine has died.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
_SESSION = "".join(f"SET tcp_{name} = {value}; " for name, value in _KEEPALIVES.items()) + (
    "SET tcp_user_timeout = '25s'; SET extra_float_digits = 3; "
    "SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'"
)


class Address:
    """A parsed database URL. Its `name` has no password, so messages may show it."""

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url) if _URL.fullmatch(url) else None
        except (psycopg.Error, UnicodeError):
            given = None
        if given is None or not re.fullmatch("[0-9,]*", str(given.get("port", ""))):
            raise BadInput(
                "The database's URL cannot be read. Write it like postgresql://USER:PASSWORD@HOST:5432/DATABASE.\n"
                "In a password, write @ as %40, / as %2F, % as %25 and a space as %20."
            )
        self._given = given
        place = ":".join(str(given[key]) for key in ("host", "port") if key in given)
        self.name = f"{given.get('dbname', 'of PostgreSQL')} at {place or 'the default address'}"

    def engine(self, patience: float, **options: Any) -> Engine:
        """Return an SQLAlchemy engine whose connections fail after `patience` seconds without an answer."""
        usual = {"application_name": "rota", "connect_timeout": min(math.ceil(patience), 10), **_KEEPALIVES}
        settings: dict[str, Any] = {**usual, **self._given, "client_encoding": "UTF8"}

        def connect() -> _Connection:
            connection = _Connection.connect(make_conninfo(**settings))
            connection.patience = patience
            connection.execute(_SESSION)
            connection.commit()
            return connection

        return create_engine("postgresql+psycopg://", creator=connect, use_native_hstore=False, **options)


class _Connection(psycopg.Connection[Any]):
    """A connection that times out. No setting of libpq's covers a frozen server, whose kernel still answers."""

    patience = math.inf

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        """Wrap an exchange with the timeout.

        psycopg resumes an exchange when its socket is ready, and with 0 ten times a second when it is not.
        """
        heard = time.monotonic()
        try:
            awaited = next(exchange)
            while True:
                if ready := (yield awaited):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.patience:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer in {self.patience:g} seconds")
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
