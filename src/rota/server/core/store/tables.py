"""The schema as it is now. migrations/ has its history, and a test checks that the two agree.

A record is kept whole as a JSON document. Columns repeat only what queries search by.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
)

REVISION = "0003"

metadata = MetaData()


class _UserText(TypeDecorator[str]):
    """Text from users. NUL and lone surrogates, which a database refuses, are stored and searched for as escapes."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


# SQLite makes only a plain INTEGER key its row id.
_Id = BigInteger().with_variant(Integer, "sqlite")

# People, teams, projects, tokens, limits and pools: few enough to be read whole at the start.
settings = Table(
    "settings",
    metadata,
    Column("kind", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("document", Text, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("owner", BigInteger, nullable=False),
    Column("live", Boolean, nullable=False),
    Column("key", _UserText),
    Column("array_id", BigInteger),
    Column("array_index", BigInteger),
    Column("name", _UserText, nullable=False),
    Column("pool", _UserText, nullable=False),
    Column("team", _UserText),
    Column("submitted_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("document", Text, nullable=False),
    Index("runs_live", "live", "id"),
    Index("runs_owner", "owner", "id"),
    Index("runs_key", "key", "owner"),
    Index("runs_task", "array_id", "array_index"),
    Index("runs_name", "name", "id"),
    Index("runs_ended", "ended_at"),
)

blobs = Table(
    "blobs", metadata, Column("digest", String, primary_key=True), Column("data", LargeBinary, nullable=False)
)

# Encrypted. Runs of one owner that were submitted with the same one share a row.
environments = Table(
    "environments",
    metadata,
    Column("owner", BigInteger, primary_key=True, autoincrement=False),
    Column("digest", String, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    Column("used_at", Double, nullable=False),
    Index("environments_used", "used_at"),
)

# Only ever added to. Reports add up its columns, so it has no document.
ledger = Table(
    "ledger",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("month", _UserText, nullable=False),
    Column("payer_kind", String, nullable=False),
    Column("payer", _UserText, nullable=False),
    Column("granted", BigInteger, nullable=False),
    Column("from_allowance", BigInteger, nullable=False),
    Column("from_grants", BigInteger, nullable=False),
    Column("note", _UserText, nullable=False),
    Column("run", BigInteger),
    Column("attempt", BigInteger),
    Column("user", _UserText),
    Column("team", _UserText),
    Column("project", _UserText),
    Column("pool", _UserText),
    Column("seconds", Double, nullable=False),
    Column("gpueq", Double, nullable=False),
    Column("cpus", Double, nullable=False),
    Column("idle_seconds", Double),
    Index("ledger_once", "run", "attempt", "month", unique=True),
    Index("ledger_at", "at"),
)

audit = Table(
    "audit",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("document", Text, nullable=False),
)

# Which server owns a PostgreSQL database. Its one row has the database's id (`site`), the server that last started on
# it, and the number of that server's commits.
tenure = Table(
    "tenure",
    metadata,
    Column("site", String, primary_key=True),
    Column("server", String, nullable=False),
    Column("commits", BigInteger, nullable=False),
)
