"""Finds the server that a client should talk to."""

from __future__ import annotations

import json
import os
import sys

from rota.model.errors import BadInput, RotaError

SHARED_HOME = "/var/lib/rota"
HANDOVER = "handover.json"  # in the shared server's folder: what it took over from personal servers
DEFAULT_STATE = ".local/state"  # in a user's home, unless XDG_STATE_HOME is set


class Address:
    """Where a server is: its folder on this machine, or else its URL."""

    def __init__(
        self,
        *,
        home: str | None = None,
        url: str | None = None,
        token: str | None = None,
        certificate: str | None = None,
    ) -> None:
        """Tidy an address as it was typed.

        `certificate` is PEM text, trusted in place of the system's authorities.
        """
        self.certificate = certificate
        self.home = home and os.path.abspath(os.path.expanduser(home))
        self.url = url and url.strip().rstrip("/")
        self.token = token and token.lstrip("\ufeff").strip()
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise BadInput("The token holds characters that no token has. Copy it again.")

    @property
    def over_ssh(self) -> bool:
        return (self.url or "").lower().startswith("ssh:")

    @property
    def host(self) -> str:
        """The value of the HTTP Host header."""
        return self.url.partition("//")[2] if self.url and not self.over_ssh else "localhost"

    @property
    def is_local(self) -> bool:
        """Whether this is a folder or a loopback URL. A loopback URL may still be a tunnel to another machine."""
        if not self.url:
            return True
        if self.over_ssh:
            return False
        from ipaddress import ip_address
        from urllib.parse import urlsplit

        try:
            host = urlsplit(self.url).hostname
            return host == "localhost" or ip_address(host or "").is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return self.home or self.url or ""


def find() -> Address:
    """Return the address from ROTA_URL, ROTA_HOME or the saved login, in that order, or else this machine's server."""
    environment = os.environ
    token = environment.get("ROTA_TOKEN")
    if url := environment.get("ROTA_URL"):
        return Address(url=url, token=token)
    home = environment.get("ROTA_HOME")
    if not home and (login := _saved_login()):
        return Address(url=login["url"], token=token or login["token"], certificate=login["certificate"])
    if not home and "ROTA_SLURM_JOB" in environment:  # or it would start a server of its own on the node
        raise RotaError(
            "A job on a Slurm cluster cannot reach Rota's server by itself.\n"
            "Use Slurm's own commands, or set ROTA_URL, and ROTA_TOKEN to what $ROTA_TOKEN_FILE holds."
        )
    if not home and "ROTA_POD_IP" in environment:
        raise RotaError(
            "A job in a pod cannot reach Rota's server by itself.\n"
            "Set ROTA_URL, and ROTA_TOKEN to what $ROTA_TOKEN_FILE holds."
        )
    address = Address(home=local_home(), token=token)
    if not token and in_job_of(address):
        with open(environment["ROTA_TOKEN_FILE"]) as file:
            address.token = file.read()
    return address


def local_home() -> str:
    """Return the folder of this machine's server: ROTA_HOME, the shared server's, or else the user's own."""
    if sys.platform != "linux":
        raise RotaError("Rota's server runs only on Linux. Run `rota login` with the address of one.")
    if home := os.environ.get("ROTA_HOME"):
        return home
    return SHARED_HOME if has_shared_server() else personal_home()


def has_shared_server() -> bool:
    return os.path.exists(f"{SHARED_HOME}/config.toml")


def personal_home() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser(f"~/{DEFAULT_STATE}"), "rota")


def replaced_home() -> str | None:
    """Return the folder of this user's personal server, if their commands go to the shared server in its place."""
    if any(map(os.environ.get, ("ROTA_URL", "ROTA_HOME"))) or not has_shared_server():
        return None
    return personal_home() if os.path.exists(f"{personal_home()}/rota.db") and not _saved_login() else None


def follow_runs(ids: list[str]) -> None:
    """Send this process's calls to the user's personal server, if these runs are from before the shared one."""
    if not (ids and (home := replaced_home())):
        return
    try:
        with open(f"{SHARED_HOME}/{HANDOVER}", "rb") as file:
            first_id = json.load(file)["first_id"]
        if all(int(each.partition("_")[0]) < first_id for each in ids):
            os.environ["ROTA_HOME"] = home
    except (OSError, ValueError, KeyError):
        return


def in_job_of(address: Address) -> bool:
    """Return whether this process is part of a job that the server at `address` runs."""
    token_file = os.environ.get("ROTA_TOKEN_FILE", "")
    return bool(address.home) and token_file.startswith(f"{address.home}/") and os.path.exists(token_file)


def login_path() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("APPDATA") or os.path.expanduser("~/.config")
    return os.path.join(folder, "rota", "login.json")


def _saved_login() -> dict[str, str] | None:
    try:
        with open(login_path(), "rb") as file:
            login = json.load(file)
        return {field: str(login[field]) for field in ("url", "token", "certificate")}
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise BadInput(f"{login_path()} is damaged. Run `rota login` again, or `rota logout`.") from None
