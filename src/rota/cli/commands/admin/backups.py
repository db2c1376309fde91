"""`rota backup` and `restore`. Both need the server's code, so they exec `rota.server.backups`."""

from __future__ import annotations

import os
import sys
import time

from rota.client.addresses import Address, find, local_home
from rota.model.errors import NotFound, Refused, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser


def backup(parser: Parser) -> None:
    parser.epilog = "It has the key to every secret, so keep it as safe as the server."
    parser.add_argument("file", metavar="FILE", nargs="?", help="default: rota-DATE.tar.gz, here")
    parser.flag("--logs", help="with the logs of the runs that have ended")
    args = parser.parse()
    if (path := args.file or ".") == "-":
        parser.error("a backup cannot go to stdout. Name a file")
    if os.path.isdir(path):
        path = os.path.join(path, time.strftime("rota-%Y%m%dT%H%M%S.tar.gz"))
    elif not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise NotFound(f"There is no folder {quoted(folder)} to put it in. Make it or mount it first.")
    _exec_server_module("backup", path, args.logs)


def restore(parser: Parser) -> None:
    parser.epilog = "The server must be stopped."
    parser.add_argument("file", metavar="FILE")
    parser.flag("--force", help="set aside the records that the server's folder has")
    args = parser.parse()
    if os.path.isdir(args.file):
        parser.error(f"{quoted(args.file)} is a folder. Name one backup in it")
    if not os.path.exists(args.file):
        raise NotFound(f"There is no file {quoted(args.file)}, or you cannot reach it.")
    _exec_server_module("restore", args.file, args.force)


def _exec_server_module(command: str, path: str, flag: bool) -> None:
    if url := find().url:
        raise Refused(f"You are logged in to {url}. Run `rota {command}` on that server's machine, as its owner.")
    words = [command, str(Address(home=local_home())), os.path.abspath(path), str(int(flag))]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rota.server.backups", *words])
