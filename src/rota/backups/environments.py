"""Takes the environments of ended runs out of a copy of the database, which is kept for longer than they are."""

import sqlite3
from contextlib import closing
from pathlib import Path

from rota.model.errors import RotaError

_USED = "SELECT {}json_extract(document, '$.environment') FROM runs WHERE json_valid(document) AND live"
# Owner 0 has those that a server has yet to encrypt.
_FROM_OWN_TABLE = f"""DELETE FROM environments WHERE (owner, digest) IN
(SELECT owner, digest FROM environments EXCEPT {_USED.format("owner, ")} EXCEPT {_USED.format("0, ")})"""
# Before schema 0003 they were among the scripts, which each have this key.
_FROM_BLOBS = f"""DELETE FROM blobs WHERE digest IN
(SELECT digest FROM blobs WHERE NOT instr(data, CAST('"interpreter":[' AS BLOB)) EXCEPT {_USED.format("")})"""


def drop_ended_environments(copy: Path) -> None:
    """Delete the environments that no live run needs, and all that SQLite's free pages still hold."""
    try:
        with closing(sqlite3.connect(copy, isolation_level=None)) as database:
            has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'environments'").fetchall()
            database.execute(_FROM_OWN_TABLE if has_table else _FROM_BLOBS)
            database.execute("VACUUM")
    except sqlite3.Error as error:
        raise RotaError(f"The environments in {copy} cannot be deleted: {error}.") from None
