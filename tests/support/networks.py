"""A network with no route out: a machine whose resolver is on loopback, and a web server one link away from it."""

import subprocess
import sys
from contextlib import ExitStack

from tests.support import machines

MACHINE, OUTSIDE = "192.0.2.1", "192.0.2.2"

# Answers every question for an IPv4 address with OUTSIDE.
_RESOLVER = f"""
import socket, struct
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("0.0.0.0", 53))
print(flush=True)
while True:
    query, client = server.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    found = question[-3] == 1
    answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton("{OUTSIDE}") if found else b""
    server.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, found, 0, 0) + question + answer, client)
"""
_WEB_SERVER = """
import http.server, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nfrom outside")
server = socketserver.TCPServer(("", 80), Handler)
print(flush=True)
server.serve_forever()
"""


class Network(ExitStack):
    """`on_machine` and `outside` are prefixes that run a command at either end."""

    def __enter__(self):
        resolver, web_server = self._start(_RESOLVER), self._start(_WEB_SERVER)
        self.on_machine, self.outside = (["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in (resolver, web_server))
        link = f"link add wire type veth peer name wire netns {web_server}\n"
        for prefix, first, address in ((self.on_machine, link, MACHINE), (self.outside, "", OUTSIDE)):
            commands = f"{first}address add {address}/24 dev wire\nlink set wire up\nlink set lo up\n"
            subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)
        return self

    def serve(self, lab, *changes):
        """Restart the lab's server on the machine. `changes` are as for `machines.start_server`."""
        lab("server", "stop")
        resolver = "echo nameserver 127.0.0.1 > resolv.conf; mount --bind resolv.conf /etc/resolv.conf"
        machines.start_server(lab, resolver, *changes, prefix=self.on_machine)
        return lab

    def _start(self, program):
        command = ["unshare", "--net", sys.executable, "-IS", "-c", program]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(process.kill)
        assert process.stdout.readline()
        return process.pid
