"""An index of runs' names, so that a search reads only those and not all of history."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_index("runs_name", "runs", ["name", "id"])
