"""The server's way into a running attempt. Each connection makes one request, in the manner of channel.py.

    execute  run `words` beside the work; session.py has the rest of the talk
    connect  reach `target`, a port or a socket's path, where the attempt listens; see usher.py

Either is refused with an `error`. All that they allow, the attempt's owner could do from inside it.
"""

import struct

PIECE = struct.Struct("!I")  # the length of what follows, on the way to an usher
SOCKET = "entrance"  # in the spool
DIRECTIONS = "entrance.json"  # in the spool, where the way in is a port: its `host`, `port` and `secret`
