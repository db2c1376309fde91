"""People, runs, and the scripts and environments that runs refer to."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "people",
        sa.Column("id", row_id, primary_key=True, autoincrement=False),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_table(
        "runs",
        sa.Column("id", row_id, primary_key=True, autoincrement=False),
        sa.Column("owner", sa.BigInteger, nullable=False),
        sa.Column("live", sa.Boolean, nullable=False),
        sa.Column("key", sa.String),
        sa.Column("array_id", sa.BigInteger),
        sa.Column("array_index", sa.BigInteger),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_index("runs_live", "runs", ["live", "id"])
    op.create_index("runs_owner", "runs", ["owner", "id"])
    op.create_index("runs_key", "runs", ["key", "owner"])
    op.create_index("runs_task", "runs", ["array_id", "array_index"])
    op.create_table(
        "blobs", sa.Column("digest", sa.String, primary_key=True), sa.Column("data", sa.LargeBinary, nullable=False)
    )
