"""The exec server, through which the server runs commands in a running attempt and connects to its ports.

Each connection makes one request, in the format of channel.py:

    execute  run `words` beside the job; session.py has the messages that follow
    connect  reach `target`, a port or a socket's path, where the attempt listens; see port_forwarder.py

Either may be refused with an `error`. They allow nothing that the attempt's owner could not do from inside it.
"""

import struct

PIECE = struct.Struct("!I")  # the length of the data that follows, on its way to a port forwarder
SOCKET = "entrance"  # the exec server's Unix socket, in the spool
ADDRESS_FILE = "entrance.json"  # in the spool, if it listens on a port: its `host`, `port` and `secret`
