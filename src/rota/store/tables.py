"""The schema as it is now. migrations/ says how it came to be, and a test holds the two together.

A record is kept whole as a JSON document. Columns repeat only what queries search by.
"""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, MetaData, String, Table, Text

REVISION = "0001"

metadata = MetaData()

# SQLite makes only a plain INTEGER key its row id.
_Id = BigInteger().with_variant(Integer, "sqlite")

people = Table(
    "people",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("document", Text, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("owner", BigInteger, nullable=False),
    Column("live", Boolean, nullable=False),
    Column("key", String),
    Column("array_id", BigInteger),
    Column("array_index", BigInteger),
    Column("document", Text, nullable=False),
    Index("runs_live", "live", "id"),
    Index("runs_owner", "owner", "id"),
    Index("runs_key", "key", "owner"),
    Index("runs_task", "array_id", "array_index"),
)

blobs = Table(
    "blobs", metadata, Column("digest", String, primary_key=True), Column("data", LargeBinary, nullable=False)
)
