"""A table for submit environments, which are encrypted for their owner and deleted when they expire.

Those that earlier releases kept among the scripts move there as they are, under owner 0. The server has the key, so
it encrypts or deletes them when it starts.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_PAGE = 200


def upgrade() -> None:
    environments = op.create_table(
        "environments",
        sa.Column("owner", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False),
    )
    op.create_index("environments_used", "environments", ["used_at"])
    blobs = sa.table("blobs", sa.column("digest", sa.String), sa.column("data", sa.LargeBinary))
    connection, last = op.get_bind(), ""
    query = sa.select(blobs.c.digest, blobs.c.data).order_by(blobs.c.digest).limit(_PAGE)
    while rows := connection.execute(query.where(blobs.c.digest > last)).all():
        last = rows[-1].digest
        # A script has a list, and an environment has only strings, in which each quote is escaped.
        if moved := [row for row in rows if b'"interpreter":[' not in row.data]:
            connection.execute(environments.insert(), [{"owner": 0, "used_at": 0, **row._mapping} for row in moved])
            connection.execute(blobs.delete().where(blobs.c.digest.in_([row.digest for row in moved])))
