import asyncio
import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.smtp import SMTP


class Mailbox:
    def __init__(self):
        self.letters = []

    async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
        self.letters.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.SMTP)))
        return "250 OK"

    def subjects(self, to):
        return sorted(letter["Subject"] for recipients, letter in self.letters if recipients == [to])


@pytest.fixture
def mailbox():
    """A real SMTP server."""
    mailbox, loop = Mailbox(), asyncio.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(mailbox, hostname="localhost", loop=loop), "127.0.0.1", 0)
    )
    mailbox.port = server.sockets[0].getsockname()[1]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mailbox
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


@pytest.fixture
def chat():
    """Takes webhooks. It answers with each of `statuses` first, and with `answer` as its text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.append((self.path, body.get("text", body)))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Location", f"{server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(server.answer.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.answer = "ok"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()
