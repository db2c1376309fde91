"""`python -m rota.server.backups backup|restore HOME FILE FLAG`. A FLAG of 1 includes logs, or forces a restore."""

import os
import sys
from pathlib import Path

from rota.model.errors import NotAllowed, NotFound, RotaError
from rota.server.backups.archives import backup
from rota.server.backups.restoring import restore


def main(command: str, home: str, archive: str, flag: str) -> int:
    os.umask(0o077)
    try:
        try:
            if os.path.exists(home) and os.stat(home).st_uid != os.geteuid():
                raise NotAllowed(f"Only the owner of {home} may run `rota {command}`. For a shared server, use sudo.")
            work = backup if command == "backup" else restore
            print(work(Path(home), Path(archive), flag == "1"), file=sys.stderr)
        except OSError as error:
            kind = NotFound if isinstance(error, FileNotFoundError) else RotaError
            raise kind(f"The {command} failed: {error.strerror}, at {error.filename or archive}.") from None
    except RotaError as error:
        print(f"rota: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
