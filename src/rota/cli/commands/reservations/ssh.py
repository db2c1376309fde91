"""`rota key`, and `rota ssh-config`, which makes `ssh NAME.rota` work."""

from __future__ import annotations

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from rota.cli.commands.reservations.forward import SUFFIX
from rota.cli.output import local_time, note, print_json, print_listing
from rota.cli.prompts import read_file
from rota.client.transport import Transport
from rota.model.errors import BadInput, RotaError, quoted
from rota.model.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.access import KeyView

_MAX_FILE = 1 << 18
# The files that `rota ssh-config` writes in ~/.ssh.
_CONFIG, _KEY, _KNOWN_HOSTS = "rota.conf", "rota_ed25519", "rota_known_hosts"
_ALIAS = "rota-gateway"


def key_add(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", nargs="+", help="a .pub file, the key's own text, or - for stdin")
    parser.json_flag()
    args = parser.parse()
    added = add_keys(Transport(), " ".join(args.key))
    if args.json:
        print_json(added)


def key_list(parser: Parser) -> None:
    def row(key: KeyView) -> list[object]:
        return [key["fingerprint"], key["algorithm"], local_time(key["added_at"]), key["name"] or None]

    parser.add_argument("--user", help="as an admin, someone else's")
    parser.json_flag()
    args = parser.parse()
    print_listing(args.json, Transport().get("/keys", user=args.user), ["FINGERPRINT", "TYPE", "ADDED", "NAME"], row)


def key_remove(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", help="its fingerprint or its name")
    parser.add_argument("--user", help="as an admin, someone else's")
    args = parser.parse()
    Transport().delete("/keys", key=args.key, user=args.user)


def add_keys(transport: Transport, given: str) -> list[KeyView]:
    """Register public keys with the gateway. `given` is a file's path, a key's own text, or `-` for stdin."""
    pasted = given.lstrip().startswith(("ssh-", "ecdsa-", "sk-")) and not os.path.exists(given) and "AAAA" in given
    text = (given if pasted else _read(given)).encode(errors="replace").decode()
    if "PRIVATE KEY" in text or text.startswith("PuTTY-User-Key"):
        raise BadInput("That is a private key, and it was not sent. Give its public half, the file that ends in .pub.")
    added: list[KeyView] = transport.post("/keys", {"keys": text}, repeatable=True)
    for key in added:
        note(f"The gateway takes your key {key['name'] or key['fingerprint']}.")
    return added


def _read(path: str) -> str:
    if len(data := read_file(os.path.expanduser(path), _MAX_FILE)) > _MAX_FILE:
        raise BadInput(f"{quoted(path)} is larger than the limit of 256K, so it is no list of keys.")
    return decode(data)


def ssh_config(parser: Parser) -> None:
    parser.epilog = f"It makes the key ~/.ssh/{_KEY}, writes ~/.ssh/{_CONFIG}, and has ~/.ssh/config include that."
    parser.flag("--laptop", help="only print the block for a machine that has no Rota")
    parser.add_argument("--via", metavar="USER@HOST", help="how that machine logs in to this one")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    path = None if args.laptop else install(transport)
    block = None if transport.address.url and not args.laptop else laptop_block(args.via)
    if args.json:
        print_json({"config": path and str(path), "laptop": block})
    elif block:
        note("For a laptop that has no Rota, put this in its ~/.ssh/config, and give `rota key add` its public key:")
        print(block, end="")


def install(transport: Transport) -> Path:
    """Write Rota's key, known host and config in ~/.ssh, and return the config's path.

    It is safe to repeat, and must be repeated after logging in to another server.
    """
    folder, host_key = Path.home() / ".ssh", transport.get("/gateway")["host_key"]
    try:
        folder.mkdir(0o700, exist_ok=True)
        add_keys(transport, _own_key(folder / _KEY))
        _replace(folder / _KNOWN_HOSTS, f"{_ALIAS} {' '.join(host_key.split()[:2])}\n".encode())
        _replace(folder / _CONFIG, os.fsencode(_own_block(folder)))
        _include(folder / "config", folder / _CONFIG)
    except OSError as error:
        raise RotaError(f"{error.filename or folder} cannot be written: {error.strerror}.") from None
    note(f"`ssh NAME{SUFFIX}` now leads into your reservations, as do scp, rsync and VS Code.")
    return folder / _CONFIG


def laptop_block(via: str | None) -> str:
    """Return the ssh config for a machine that has no Rota, and reaches the gateway through this one."""
    via = via or f"{getpass.getuser()}@{socket.gethostname()}"
    if via.startswith("-") or len(via.split()) != 1 or not via.isprintable():
        raise BadInput("--via takes what you would give ssh, as in alice@gpu1.")
    # The laptop's shell reads it first, and then this machine's. Windows knows only double quotes.
    remote = shlex.join(_gateway_command()).replace("%", "%%")
    remote = "".join(f"\\{char}" if char in '\\"$`' else char for char in remote)
    return _host_block(
        ProxyCommand=f'ssh -T {shlex.quote(via)} "{remote} %h"',
        HostKeyAlias=f"{_ALIAS}-{socket.gethostname()}",
        StrictHostKeyChecking="accept-new",  # it comes over a connection that ssh has already checked
    )


def _own_block(folder: Path) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return "# `rota ssh-config` writes this file afresh each time.\n" + _host_block(
        ProxyCommand=f"{join(_gateway_command()).replace('%', '%%')} %h",
        IdentityFile=_quote_path(folder / _KEY).replace("%", "%%"),
        IdentitiesOnly="yes",
        HostKeyAlias=_ALIAS,
        UserKnownHostsFile=_quote_path(folder / _KNOWN_HOSTS).replace("%", "%%"),
    )


def _host_block(**settings: str) -> str:
    return "".join([f"Host *{SUFFIX}\n", *(f"    {name} {value}\n" for name, value in settings.items())])


def _quote_path(path: Path) -> str:
    return '"' + path.as_posix().replace("\\", "\\\\").replace('"', '\\"') + '"'


def _gateway_command() -> list[str]:
    """Return the command that ssh runs as its ProxyCommand.

    Paths are absolute, since an editor starts ssh with its own PATH. Symlinks are kept, since they outlast upgrades.
    """
    program = sys.argv[0] if Path(sys.argv[0]).stem == "rota" else shutil.which("rota")
    command = [os.path.abspath(program)] if program else [sys.executable, "-Pm", "rota"]
    if (home := os.environ.get("ROTA_HOME")) and sys.platform != "win32":
        command = ["env", f"ROTA_HOME={os.path.abspath(os.path.expanduser(home))}", *command]
    return [*command, "gateway"]


def _own_key(path: Path) -> str:
    """Make Rota's key pair if it is missing, and return the public key.

    It has no passphrase, since it opens nothing without its owner's access to the server too.
    """
    try:
        if not path.exists():
            _keygen("-q", "-t", "ed25519", "-N", "", "-C", f"rota@{socket.gethostname()}", "-f", str(path))
        return _keygen("-y", "-P", "", "-f", str(path))
    except FileNotFoundError:
        raise RotaError("OpenSSH's client is not installed here. `rota ssh NAME` works without it.") from None


def _keygen(*arguments: str) -> str:
    ran = subprocess.run(["ssh-keygen", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if ran.returncode:
        raise RotaError(f"ssh-keygen failed: {' '.join(ran.stderr.splitlines()[-1:]).rstrip('.')}.")
    return ran.stdout


def _include(config: Path, ours: Path) -> None:
    """Add an Include line at the top of the ssh config. Below a Host line it would apply only to that host."""
    line = os.fsencode(f"Include {_quote_path(ours)}")
    before = config.read_bytes().removeprefix(b"\xef\xbb\xbf") if config.exists() else b""
    if line not in before.splitlines():
        _replace(config.resolve(), line + b"\n\n" + before)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
