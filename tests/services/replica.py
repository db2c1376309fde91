"""A small model server, for services to run. It answers only those who have its proxy's token, unless it is OPEN."""

import base64
import hashlib
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RUN, FOLDER = os.environ["ROTA_RUN_ID"], Path(os.environ["FOLDER"])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if self.path == "/health":
            vouched = self.headers["Authorization"] == f"Bearer {os.environ['ROTA_PROXY_TOKEN']}"
            self.reply(200 if vouched and not (FOLDER / f"sick.{RUN}").exists() else 500)
        elif self.headers["Upgrade"]:
            self.echo_frames()
        elif self.path.startswith("/stream/"):
            self.stream(FOLDER / self.path.removeprefix("/stream/"))
        elif self.path == "/die":
            with (FOLDER / "deaths").open("a") as deaths:
                deaths.write("x")
            self.close_connection = True
        elif self.path == "/login":
            self.reply(302, {"Location": "/home", "Set-Cookie": "app=1; Domain=localhost; Path=/"})
        else:
            self.reply(200)

    do_GET = do_POST = do_HEAD = answer  # noqa: N815

    def body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def reply(self, status, headers=None):
        seen = {
            "run": int(RUN),
            "pid": os.getpid(),
            "version": os.environ.get("VERSION"),
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "vouched": self.headers["Authorization"] == f"Bearer {os.environ['ROTA_PROXY_TOKEN']}",
            "digest": hashlib.sha256(self.body()).hexdigest(),
        }
        data = json.dumps(seen).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def stream(self, gate):
        """One line, and the last once the gate exists. It notes a caller who leaves before that."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"6\r\nfirst\n\r\n")
        self.connection.settimeout(0.05)
        while not gate.exists():
            try:
                if not self.connection.recv(1):
                    gate.with_suffix(".left").touch()
                    self.close_connection = True
                    return
            except TimeoutError:
                pass
        self.connection.settimeout(None)
        self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")

    def echo_frames(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.end_headers()
        self.close_connection = True
        while head := self.rfile.read(2):
            mask, data = self.rfile.read(4), self.rfile.read(head[1] & 0x7F)
            self.wfile.write(bytes([head[0], len(data), *(byte ^ mask[at % 4] for at, byte in enumerate(data))]))
            if head[0] & 0xF == 8:
                return

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    time.sleep(float(os.environ.get("LOADING", 0)))
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("FIXED_PORT") or os.environ["PORT"])), Handler).serve_forever()
