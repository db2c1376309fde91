"""The identity of a Unix socket's peer."""

import os
import socket

from rota.node.sockets import peer_of
from tests.support import needs


@needs.root
def test_a_uid_past_two_billion_is_read_whole():
    uid = 3_000_000_000  # such as Active Directory's mapped ids
    os.seteuid(uid)
    try:
        ours, theirs = socket.socketpair()
    finally:
        os.seteuid(0)
    with ours, theirs:
        assert peer_of(ours) == (os.getpid(), uid, os.getegid())
