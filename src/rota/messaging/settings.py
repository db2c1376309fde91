"""Where an admin lets messages go."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

TIMEOUT = 15


class Undelivered(Exception):
    """It says why, without the secret that an address may hold."""

    def __init__(self, why: str, *, lasting: bool = False) -> None:
        super().__init__(why)
        self.lasting = lasting  # another try would fail too


@dataclass(frozen=True, slots=True)
class Relay:
    """The SMTP server."""

    host: str
    port: int
    sender: str
    security: Literal["starttls", "tls", "none"] = "starttls"
    user: str | None = None
    password_file: Path | None = None
    domain: str | None = None  # NAME@domain reaches someone who has given no address


@dataclass(frozen=True, slots=True)
class Channels:
    relay: Relay | None = None
    webhooks: tuple[str, ...] = ()  # how a webhook's URL may begin


NO_CHANNELS = Channels()
