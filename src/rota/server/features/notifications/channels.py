"""Sends a message by email or to a webhook, and checks webhooks' URLs against what an admin allows."""

import html
import json
import re
import smtplib
import ssl
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from rota.model.errors import BadInput, Refused, quoted
from rota.model.notifications import Message
from rota.model.text import decode
from rota.model.words import listed

# No user name, escape or backslash, so that no two parsers can disagree on where it leads.
_URL = re.compile(r"(https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?)(/[\w./~@:+=,-]*)?(\?[\w.~%&=+,:/-]*)?", re.A)
TIMEOUT = 15
_MOST_READ = 4096  # of a webhook's answer

# Teams is known by its paths, since its hosts differ between clouds and have changed more than once.
_TEAMS_WORKFLOW = r"/triggers/[^/]+/paths/invoke"
_TEAMS_PATH = re.compile(f"{_TEAMS_WORKFLOW}|^/webhookb2/")
_WORKFLOW_PATH = re.compile(f"{_TEAMS_WORKFLOW}|^/(triggers|workflows)/")
# Failures that come with the status 200.
_TEAMS_ERROR = re.compile(r"Microsoft Teams endpoint returned HTTP error ([0-9]{3})")
_FAILURE = re.compile(r'^Webhook message delivery failed|^\s*\{\s*"(ok|success)"\s*:\s*false')
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


def checked_url(text: str) -> str:
    """Return a webhook's URL in its normal form, or raise BadInput."""
    url = text.strip()
    if len(url) > 1000 or not (match := _URL.fullmatch(url)) or ".." in (match[2] or "").split("/"):
        raise BadInput(f"{quoted(text)} is not a plain URL, such as https://hooks.slack.com/services/T0/B0/x.")
    return f"{match[1].lower()}{match[2] or '/'}{match[3] or ''}"


def require_allowed(url: str, allowed: Sequence[str]) -> None:
    """Refuse a URL unless it is one of the allowed URLs, or lies below one."""
    if not any(url.partition("?")[0] == each or url.startswith(f"{each.rstrip('/')}/") for each in allowed):
        where = f"only to {listed(allowed)}" if allowed else "nowhere"
        raise Refused(f"Webhooks may go {where}.\nAn admin can add to `webhooks` under [notifications] in config.toml.")


def masked(url: str) -> str:
    """Return a webhook's URL without its path, since anyone who has the whole URL can post to it."""
    return f"{'/'.join(url.split('/')[:3])}/..."


class Undelivered(Exception):
    """A message could not be sent. The text gives the cause, without any secret that the address holds."""

    def __init__(self, why: str, *, permanent: bool = False) -> None:
        super().__init__(why)
        self.permanent = permanent  # another try would fail too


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
    """The places to which an admin lets messages go."""

    relay: Relay | None = None
    webhooks: tuple[str, ...] = ()  # how a webhook's URL may begin


NO_CHANNELS = Channels()


def send_mail(relay: Relay, to: str, message: Message) -> None:
    try:
        with _connect(relay) as server:
            if relay.security == "starttls":
                server.starttls(context=ssl.create_default_context())
            if relay.user and relay.password_file:
                server.login(relay.user, decode(relay.password_file.read_bytes()).strip())
            server.send_message(_compose(relay, to, message), relay.sender, [to])
    except smtplib.SMTPRecipientsRefused as error:
        code, _ = error.recipients[to]
        raise Undelivered(f"the mail server refused {to}, with code {code}", permanent=code >= 500) from None
    except (OSError, UnicodeError) as error:
        raise Undelivered(f"the mail server {relay.host}:{relay.port} failed: {error}") from None


def _connect(relay: Relay) -> smtplib.SMTP:
    if relay.security == "tls":
        return smtplib.SMTP_SSL(relay.host, relay.port, timeout=TIMEOUT, context=ssl.create_default_context())
    return smtplib.SMTP(relay.host, relay.port, timeout=TIMEOUT)


def _compose(relay: Relay, to: str, message: Message) -> EmailMessage:
    mail = EmailMessage()
    mail["From"], mail["To"] = relay.sender, to
    # The library would decode a name that looks like an encoded word, line breaks and all.
    mail["Subject"] = f"[Rota] {' '.join(message.subject.split())}".replace("=?", "= ?")
    mail["Date"], mail["Message-ID"] = formatdate(), make_msgid(domain=relay.sender.partition("@")[2])
    mail["Auto-Submitted"] = "auto-generated"  # so that no auto-reply answers it
    mail.set_content(message.text, cte="quoted-printable")
    return mail


def post(url: str, message: Message) -> None:
    """Post a message to a webhook: as a card for Teams, and otherwise in the form that Slack and Mattermost accept.

    Redirects are not followed, since one could lead where an admin has not allowed.
    """
    parts = urlsplit(url)
    body = json.dumps(_card(message) if _TEAMS_PATH.search(parts.path) else _slack_message(message))
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(kind(parts.netloc, timeout=TIMEOUT)) as connection:
            target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            connection.request("POST", target, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                status, answer = response.status, response.read(_MOST_READ).decode(errors="replace")
    except (OSError, HTTPException, OverflowError, UnicodeError) as error:
        raise Undelivered(f"{masked(url)} cannot be reached: {error}") from None
    if status < 300 and (relayed := _TEAMS_ERROR.search(answer)):
        status = int(relayed[1])
    if status >= 300:
        raise Undelivered(f"{masked(url)} answered with status {status}", permanent=status < 500 and status != 429)
    if _WEB_PAGE.match(answer):
        raise Undelivered(f"{masked(url)} answered with a web page, so it is not a webhook", permanent=True)
    if _FAILURE.search(answer):
        raise Undelivered(f"{masked(url)} answered that it did not post the message", permanent=True)


def is_workflow(url: str) -> bool:
    """Return whether a webhook starts a workflow of Teams or Slack, which answers before it has posted anything."""
    return bool(_WORKFLOW_PATH.search(urlsplit(url).path))


def _slack_message(message: Message) -> dict[str, object]:
    # Escaping keeps a run's name from becoming a link, or a mention of the whole channel.
    text = html.escape(f"{message.subject}\n{message.text}", quote=False)
    return {"text": text.replace("@", "@\u200b").replace("](", "]\u200b("), "mrkdwn": False}


def _card(message: Message) -> dict[str, object]:
    """Return the message as an Adaptive Card. Its text is in TextRuns, since a TextBlock would read it as Markdown."""
    lines = [(message.subject, "bolder"), *((line, "default") for line in message.text.splitlines() if line)]
    runs = [{"type": "TextRun", "text": text, "weight": weight} for text, weight in lines]
    body = [{"type": "RichTextBlock", "inlines": [run]} for run in runs]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}
