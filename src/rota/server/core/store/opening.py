"""Opens the database that belongs with a server's folder.

Any other database is refused. With one, the server would know none of the running work and stop it, and would give old
logs to new runs.
"""

from pathlib import Path

from rota.model.errors import Refused, RotaError
from rota.server.core.store.database import Database
from rota.server.core.store.sqlite import Sqlite


def open_database(home: Path, url: str | None = None) -> Database:
    """Open the folder's SQLite file, or the PostgreSQL database that `url` names."""
    file, pairing = home / "rota.db", home / "postgres.id"
    if url is None:
        if pairing.exists():
            raise Refused(
                f"{home} belongs with a PostgreSQL database, and none is named.\n"
                "Set ROTA_DATABASE_URL, or `database` under [server] in config.toml."
            )
        return Sqlite(file)
    if file.exists():
        raise Refused(
            f"{file} holds this server's records, and Rota does not copy them to PostgreSQL unasked.\n"
            "Name no database, or move them with `rota backup` and `rota restore --force`."
        )
    try:
        from rota.server.core.store.postgres import Postgres
    except ImportError as error:
        missing = str(error).partition("\n")[0].rstrip(".")
        raise RotaError(f"PostgreSQL needs psycopg ({missing}). Install Rota with its extra: rota[postgres].") from None
    database_id = pairing.read_text().strip() if pairing.exists() else None
    database = Postgres(url, database_id)
    if not database_id:
        pairing.write_text(f"{database.id}\n")
    return database
