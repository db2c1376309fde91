"""Closes the TCP and UDP ports of a version 2 cgroup to everyone but its owner.

An eBPF filter sees each packet that arrives at one of the cgroup's sockets. If the packet would open a TCP connection,
or is for an unconnected UDP socket, the filter finds the socket that sent it, and drops the packet unless that socket
is the owner's. A packet from another machine has no such socket. Nothing outside the cgroup is touched.

A UDP client cannot be told from a server. So a second filter records where the cgroup sends datagrams, and replies
from there are let in.

The kernel's lookup misses a sender that is bound to a network device, as all that use a link-local IPv6 address are.
So the second filter also tags what the cgroup sends within the machine, and the first trusts its owner's tag. The
tag is the packet's priority, which means nothing on loopback, and which needs privilege to be set above 6.
"""

from __future__ import annotations

import os
import socket

from rota.node.isolation import bpf
from rota.node.isolation.bpf import (
    ADD,
    AND,
    CALL,
    CONTEXT,
    COPY,
    EXIT,
    JUMP,
    LOAD_BYTE,
    LOAD_POINTER,
    LOAD_WORD,
    RESULT,
    SET,
    SHIFT_LEFT,
    SKIP_IF,
    SKIP_UNLESS,
    STACK,
    STORE_POINTER,
    Jump,
    Program,
    instruction,
)
from rota.node.spool import PortFilter

_PACKET_TYPE, _ETHER_TYPE, _PRIORITY, _INTERFACE, _ITS_SOCKET = 4, 16, 32, 40, 168  # in struct __sk_buff
_PROTOCOL, _PORT, _STATE = 12, 44, 72  # in struct bpf_sock
_LOOPBACK_INTERFACE, _LOOPED_MULTICAST, _IPV4 = 1, 5, socket.htons(0x0800)
_UNCONNECTED, _LISTENING = 7, 10
_TCP_FLAGS, _SYN = 13, 2
_MAP_LOOKUP, _MAP_UPDATE, _LOAD_BYTES, _FULL_SOCKET, _READ_KERNEL = 1, 2, 26, 95, 113  # the kernel's helpers
_FIND_TCP, _FIND_UDP, _RELEASE = 84, 85, 86
_THIS_NETWORK, _UNLESS_PRESENT = -1, 1

# Registers that last through a call.
_PACKET, _TRANSPORT, _PORTS_AT, _FLOW_SIZE = 6, 7, 8, 9
# The stack has a flow, as struct bpf_sock_tuple with the cgroup's end first, and two words to work in.
_FLOW, _FLOW_BYTES, _WORD, _POINTER = -40, 36, -48, -56
_MOST_FLOWS = 1024  # the least recently used is forgotten
_BEGUN_OUTSIDE, _BEGUN_INSIDE = 0, 1


class Filters:
    """The two loaded programs. Loading takes a millisecond, so a spare supervisor keeps them for its next attempt."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._rules: PortFilter | None = None

    def attach(self, cgroup: str, rules: PortFilter) -> None:
        if rules != self._rules:
            self.close()
            with bpf.lru_map(_FLOW_BYTES, 4, _MOST_FLOWS) as flows:
                self.descriptors.append(bpf.load(bpf.LEAVING, _outgoing(flows, rules)))
                self.descriptors.append(bpf.load(bpf.ARRIVING, _incoming(flows, rules)))
            self._rules = rules
        for hook, loaded in zip((bpf.LEAVING, bpf.ARRIVING), self.descriptors):
            bpf.attach_loaded(cgroup, hook, loaded)

    def close(self) -> None:
        """Close the programs' descriptors. Programs that are attached stay attached."""
        self._rules = None
        while self.descriptors:
            os.close(self.descriptors.pop())


filters = Filters()  # this process's


def _tag(rules: PortFilter) -> int:
    return rules.uid ^ (1 << 31)


def _outgoing(flows: int, rules: PortFilter) -> Program:
    yield instruction(LOAD_WORD, 2, source=CONTEXT, offset=_INTERFACE)
    yield Jump(SKIP_UNLESS, 2, _LOOPBACK_INTERFACE, "tagged")
    yield instruction(SET, 2, value=_tag(rules))
    yield instruction(bpf.STORE_WORD, CONTEXT, source=2, offset=_PRIORITY)
    yield "tagged"
    yield from _select_socket([])
    yield Jump(SKIP_UNLESS, _TRANSPORT, socket.IPPROTO_UDP, "allow")
    yield from _read_flow(incoming=False, unreadable="allow")
    yield from _record(flows, _BEGUN_INSIDE)
    yield from _verdict("allow", 1)


def _incoming(flows: int, rules: PortFilter) -> Program:
    yield from _select_socket(rules.published)
    yield from _read_flow(incoming=True, unreadable="drop")
    yield Jump(SKIP_IF, _TRANSPORT, socket.IPPROTO_UDP, "udp")

    yield from _load_bytes(_TCP_FLAGS, _WORD, 1, "drop", after=_PORTS_AT)
    yield instruction(LOAD_BYTE, 1, source=STACK, offset=_WORD)
    yield instruction(AND, 1, value=_SYN)
    yield Jump(SKIP_IF, 1, 0, "allow")  # the rest of a handshake that was allowed
    yield from _require_owner(_FIND_TCP, rules)
    yield Jump(JUMP, 0, 0, "allow")

    yield "udp"
    yield from _map_and_flow(flows)
    yield instruction(CALL, value=_MAP_LOOKUP)
    yield Jump(SKIP_IF, RESULT, 0, "not a reply")
    yield instruction(LOAD_WORD, 1, source=RESULT)
    yield Jump(SKIP_IF, 1, _BEGUN_INSIDE, "allow")
    yield "not a reply"
    yield from _require_owner(_FIND_UDP, rules)
    yield from _record(flows, _BEGUN_OUTSIDE)  # so that answering it opens nothing to the next user of that port
    yield from _verdict("allow", 1)
    yield from _verdict("drop", 0)


def _select_socket(published: list[int]) -> Program:
    """Allow the packet unless the cgroup's socket is a listener, or unconnected UDP, on a port that is closed."""
    yield instruction(COPY, _PACKET, source=CONTEXT)
    yield instruction(LOAD_POINTER, 1, source=_PACKET, offset=_ITS_SOCKET)
    yield Jump(SKIP_IF, 1, 0, "allow")
    yield instruction(LOAD_WORD, 2, source=1, offset=_STATE)
    yield instruction(SET, _TRANSPORT, value=socket.IPPROTO_TCP)
    yield Jump(SKIP_IF, 2, _LISTENING, "selected")
    yield Jump(SKIP_UNLESS, 2, _UNCONNECTED, "allow")
    yield instruction(CALL, value=_FULL_SOCKET)
    yield Jump(SKIP_IF, RESULT, 0, "allow")
    yield instruction(LOAD_WORD, 2, source=RESULT, offset=_PROTOCOL)
    yield Jump(SKIP_UNLESS, 2, socket.IPPROTO_UDP, "allow")
    yield instruction(SET, _TRANSPORT, value=socket.IPPROTO_UDP)
    yield "selected"
    yield instruction(LOAD_POINTER, 1, source=_PACKET, offset=_ITS_SOCKET)
    yield Jump(SKIP_IF, 1, 0, "allow")
    yield instruction(LOAD_WORD, 2, source=1, offset=_PORT)
    for port in published:
        yield Jump(SKIP_IF, 2, port, "allow")


def _read_flow(incoming: bool, unreadable: str) -> Program:
    """Copy the packet's addresses and ports to the stack."""

    def copy_ends(address_at: int, size: int) -> Program:
        ours, theirs = (1, 0) if incoming else (0, 1)
        yield from _load_bytes(address_at + ours * size, _FLOW, size, unreadable)
        yield from _load_bytes(address_at + theirs * size, _FLOW + size, size, unreadable)
        yield from _load_bytes(ours * 2, _FLOW + 2 * size, 2, unreadable, after=_PORTS_AT)
        yield from _load_bytes(theirs * 2, _FLOW + 2 * size + 2, 2, unreadable, after=_PORTS_AT)
        yield instruction(SET, _FLOW_SIZE, value=2 * size + 4)

    yield instruction(SET, 1, value=0)
    for offset in range(_WORD, 0, 8):
        yield instruction(STORE_POINTER, STACK, source=1, offset=offset)
    yield instruction(LOAD_WORD, 1, source=_PACKET, offset=_ETHER_TYPE)
    yield Jump(SKIP_IF, 1, _IPV4, "ipv4")

    yield from _load_bytes(6, _WORD, 1, unreadable)  # the next header, which must not be an extension
    yield instruction(LOAD_BYTE, 1, source=STACK, offset=_WORD)
    yield instruction(bpf.SUBTRACT_REGISTER, 1, source=_TRANSPORT)
    yield Jump(SKIP_UNLESS, 1, 0, unreadable)
    yield instruction(SET, _PORTS_AT, value=40)
    yield from copy_ends(8, 16)
    yield Jump(JUMP, 0, 0, "flow read")

    yield "ipv4"
    yield from _load_bytes(0, _WORD, 1, unreadable)  # the header's length, in words
    yield instruction(LOAD_BYTE, _PORTS_AT, source=STACK, offset=_WORD)
    yield instruction(AND, _PORTS_AT, value=0xF)
    yield instruction(SHIFT_LEFT, _PORTS_AT, value=2)
    yield from copy_ends(12, 4)
    yield "flow read"


def _require_owner(find: int, rules: PortFilter) -> Program:
    """Drop the packet unless a socket of the owner's on this machine sent it."""
    local, owners = f"local {find}", f"owner's {find}"
    yield instruction(LOAD_WORD, 1, source=_PACKET, offset=_INTERFACE)
    yield Jump(SKIP_IF, 1, _LOOPBACK_INTERFACE, local)
    yield instruction(LOAD_WORD, 1, source=_PACKET, offset=_PACKET_TYPE)
    yield Jump(SKIP_UNLESS, 1, _LOOPED_MULTICAST, "drop")
    yield local
    yield instruction(LOAD_WORD, 1, source=_PACKET, offset=_PRIORITY)
    yield Jump(bpf.SKIP_IF_WORD, 1, _tag(rules), owners)
    yield instruction(COPY, 1, source=_PACKET)
    yield from _address(2, _FLOW)
    yield instruction(COPY, 3, source=_FLOW_SIZE)
    yield instruction(SET, 4, value=_THIS_NETWORK)
    yield instruction(SET, 5, value=0)
    yield instruction(CALL, value=find)
    yield Jump(SKIP_IF, RESULT, 0, "drop")
    # struct bpf_sock has no uid, so it is read from the kernel's own struct sock. An offset can be added only to a
    # copy of that address, as a number.
    yield instruction(STORE_POINTER, STACK, source=RESULT, offset=_POINTER)
    yield from _address(3, _POINTER)
    yield from _read_kernel(8)
    yield instruction(LOAD_POINTER, 3, source=STACK, offset=_WORD)
    yield instruction(ADD, 3, value=rules.uid_offset)
    yield from _read_kernel(4)
    yield instruction(LOAD_POINTER, 1, source=STACK, offset=_POINTER)
    yield instruction(CALL, value=_RELEASE)
    yield instruction(LOAD_WORD, 1, source=STACK, offset=_WORD)
    yield Jump(bpf.SKIP_UNLESS_WORD, 1, rules.uid, "drop")
    yield owners


def _read_kernel(size: int) -> Program:
    """Copy from the address in register 3 to the stack's word."""
    yield from _address(1, _WORD)
    yield instruction(SET, 2, value=size)
    yield instruction(CALL, value=_READ_KERNEL)


def _record(flows: int, origin: int) -> Program:
    """Remember which end began the flow, unless that is known."""
    yield instruction(bpf.SET_WORD, STACK, offset=_WORD, value=origin)
    yield from _map_and_flow(flows)
    yield from _address(3, _WORD)
    yield instruction(SET, 4, value=_UNLESS_PRESENT)
    yield instruction(CALL, value=_MAP_UPDATE)


def _map_and_flow(flows: int) -> Program:
    yield from bpf.load_map(1, flows)
    yield from _address(2, _FLOW)


def _load_bytes(offset: int, target: int, size: int, unreadable: str, after: int | None = None) -> Program:
    """Copy from the packet to the stack. `after` is a register that the offset counts from."""
    yield instruction(COPY, 1, source=_PACKET)
    yield instruction(SET, 2, value=offset)
    if after:
        yield instruction(bpf.ADD_REGISTER, 2, source=after)
    yield from _address(3, target)
    yield instruction(SET, 4, value=size)
    yield instruction(CALL, value=_LOAD_BYTES)
    yield Jump(SKIP_UNLESS, RESULT, 0, unreadable)


def _address(register: int, on_stack: int) -> Program:
    yield instruction(COPY, register, source=STACK)
    yield instruction(ADD, register, value=on_stack)


def _verdict(label: str, result: int) -> Program:
    yield label
    yield instruction(SET, RESULT, value=result)
    yield instruction(EXIT)
