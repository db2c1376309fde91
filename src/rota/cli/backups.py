"""`rota backup` and `restore`. They need the server's own code, so each becomes a process that has it."""

from __future__ import annotations

import os
import sys
import time

from rota.client.addresses import Address, find, local_home
from rota.model.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser


def backup(parser: Parser) -> None:
    parser.epilog = "It has the key to every secret, so keep it as safe as the server."
    parser.add_argument("file", metavar="FILE", nargs="?", help="default: rota-DATE.tar.gz, here")
    parser.flag("--logs", help="with the logs of the runs that have ended")
    args = parser.parse()
    path = args.file or "."
    if os.path.isdir(path):
        path = os.path.join(path, time.strftime("rota-%Y%m%dT%H%M%S.tar.gz"))
    _become("backup", path, args.logs)


def restore(parser: Parser) -> None:
    parser.epilog = "The server must be stopped."
    parser.add_argument("file", metavar="FILE")
    parser.flag("--force", help="set aside the records that the server's folder has")
    args = parser.parse()
    _become("restore", args.file, args.force)


def _become(command: str, path: str, flag: bool) -> None:
    if url := find().url:
        raise Refused(f"You are logged in to {url}. Run `rota {command}` on that server's machine, as its owner.")
    words = [command, str(Address(home=local_home())), os.path.abspath(path), str(int(flag))]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rota.backups", *words])
