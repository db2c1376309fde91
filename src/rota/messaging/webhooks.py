"""Posts in the form that Slack, Mattermost and their like take."""

import html
import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from rota.messaging.addresses import masked
from rota.messaging.settings import TIMEOUT, Undelivered
from rota.model.notifications import Message


def post(url: str, message: Message) -> None:
    """It follows no redirect, which could lead where an admin has not allowed."""
    parts = urlsplit(url)
    # Escaped, a run's name can be neither a link nor a call to the whole channel.
    text = html.escape(f"{message.subject}\n{message.text}", quote=False).replace("@", "@\u200b")
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(kind(parts.netloc, timeout=TIMEOUT)) as connection:
            target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            body = json.dumps({"text": text, "mrkdwn": False})
            connection.request("POST", target, body, {"Content-Type": "application/json"})
            status = connection.getresponse().status
    except (OSError, HTTPException, OverflowError, UnicodeError) as error:
        raise Undelivered(f"{masked(url)} cannot be reached: {error}") from None
    if status >= 300:
        raise Undelivered(f"{masked(url)} answered with status {status}", lasting=status < 500 and status != 429)
