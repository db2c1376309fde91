"""Settings, runs with their scripts and environments, the ledger, the audit log and the tenure."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "settings",
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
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
        sa.Column("name", sa.String, nullable=False),
        sa.Column("pool", sa.String, nullable=False),
        sa.Column("team", sa.String),
        sa.Column("submitted_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_index("runs_live", "runs", ["live", "id"])
    op.create_index("runs_owner", "runs", ["owner", "id"])
    op.create_index("runs_key", "runs", ["key", "owner"])
    op.create_index("runs_task", "runs", ["array_id", "array_index"])
    op.create_index("runs_ended", "runs", ["ended_at"])
    op.create_table(
        "blobs", sa.Column("digest", sa.String, primary_key=True), sa.Column("data", sa.LargeBinary, nullable=False)
    )
    op.create_table(
        "ledger",
        sa.Column("id", row_id, primary_key=True, autoincrement=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("month", sa.String, nullable=False),
        sa.Column("payer_kind", sa.String, nullable=False),
        sa.Column("payer", sa.String, nullable=False),
        sa.Column("granted", sa.BigInteger, nullable=False),
        sa.Column("from_allowance", sa.BigInteger, nullable=False),
        sa.Column("from_grants", sa.BigInteger, nullable=False),
        sa.Column("note", sa.String, nullable=False),
        sa.Column("run", sa.BigInteger),
        sa.Column("attempt", sa.BigInteger),
        sa.Column("user", sa.String),
        sa.Column("team", sa.String),
        sa.Column("project", sa.String),
        sa.Column("pool", sa.String),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("gpueq", sa.Double, nullable=False),
        sa.Column("cpus", sa.Double, nullable=False),
        sa.Column("idle_seconds", sa.Double),
    )
    op.create_index("ledger_once", "ledger", ["run", "attempt", "month"], unique=True)
    op.create_index("ledger_at", "ledger", ["at"])
    op.create_table(
        "audit",
        sa.Column("id", row_id, primary_key=True, autoincrement=False),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_table(
        "tenure",
        sa.Column("site", sa.String, primary_key=True),
        sa.Column("server", sa.String, nullable=False),
        sa.Column("commits", sa.BigInteger, nullable=False),
    )
