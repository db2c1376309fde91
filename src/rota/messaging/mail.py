"""Email, through the site's SMTP server."""

import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

from rota.messaging.settings import TIMEOUT, Relay, Undelivered
from rota.model.notifications import Message
from rota.model.text import decode


def send_mail(relay: Relay, to: str, message: Message) -> None:
    try:
        with _connect(relay) as server:
            if relay.security == "starttls":
                server.starttls(context=ssl.create_default_context())
            if relay.user and relay.password_file:
                server.login(relay.user, decode(relay.password_file.read_bytes()).strip())
            server.send_message(_letter(relay, to, message), relay.sender, [to])
    except smtplib.SMTPRecipientsRefused as error:
        code, _ = error.recipients[to]
        raise Undelivered(f"the mail server refused {to}, with code {code}", lasting=code >= 500) from None
    except (OSError, UnicodeError) as error:
        raise Undelivered(f"the mail server {relay.host}:{relay.port} failed: {error}") from None


def _connect(relay: Relay) -> smtplib.SMTP:
    if relay.security == "tls":
        return smtplib.SMTP_SSL(relay.host, relay.port, timeout=TIMEOUT, context=ssl.create_default_context())
    return smtplib.SMTP(relay.host, relay.port, timeout=TIMEOUT)


def _letter(relay: Relay, to: str, message: Message) -> EmailMessage:
    letter = EmailMessage()
    letter["From"], letter["To"] = relay.sender, to
    # The library would decode a name that looks like an encoded word, line breaks and all.
    letter["Subject"] = f"[Rota] {' '.join(message.subject.split())}".replace("=?", "= ?")
    letter["Date"], letter["Message-ID"] = formatdate(), make_msgid(domain=relay.sender.partition("@")[2])
    letter["Auto-Submitted"] = "auto-generated"  # so that nobody's holiday notice answers it
    letter.set_content(message.text, cte="quoted-printable")
    return letter
