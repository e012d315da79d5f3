"""The machine's TCP and Unix sockets, from the kernel's sock_diag: only it has peers and byte counts."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_TIME_WAIT, _LISTEN = 6, 10
_TCP_INFO = 2
# In struct tcp_info: tcpi_bytes_acked, tcpi_bytes_received, tcpi_data_segs_in and tcpi_data_segs_out.
_TCP_TOTALS = struct.Struct("120xQQ16xII")
_UNIX_NAME, _UNIX_PEER, _UNIX_BACKLOG = 0, 2, 3
_UNIX_SHOW = 0x01 | 0x04 | 0x08

_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


@dataclass(frozen=True, slots=True)
class Socket:
    # The other end's address, or for a listener its own.
    name: str
    # The other end's inode, or its listener's while the connection has not been accepted.
    peer: int | None = None
    listening: bool = False
    # The other end is, or for a listener may be, on another machine.
    remote: bool = False
    # For TCP: bytes received and sent, then segments with data received and sent.
    totals: tuple[int, ...] | None = None


def read_sockets() -> dict[int, Socket]:
    """Every TCP and Unix socket, by inode. Those of other network namespaces are absent."""
    sockets: dict[int, Socket] = {}
    for reader in (_tcp_sockets, _unix_sockets):
        with contextlib.suppress(OSError, AttributeError, struct.error):
            sockets.update(reader())
    return sockets


def _tcp_sockets() -> dict[int, Socket]:
    rows = []
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), 0xFFF & ~(1 << _TIME_WAIT))
        for reply in _dump(request):
            ports = struct.unpack_from(">HH", reply, 4)
            near, far = (_address(family, reply[at : at + 16], port) for at, port in zip((8, 24), ports, strict=True))
            info = _attributes(reply, 72).get(_TCP_INFO, b"")
            sent, received, *segments = _TCP_TOTALS.unpack_from(info.ljust(_TCP_TOTALS.size, b"\0"))
            moved = received, sent, *segments
            rows.append((struct.unpack_from("I", reply, 68)[0], reply[1], near, far, moved))
    ends = {(near, far): inode for inode, state, near, far, _ in rows if state != _LISTEN}
    listeners = {near[1]: inode for inode, state, near, _, _ in rows if state == _LISTEN}
    sockets = {}
    for inode, state, near, far, moved in rows:
        if state == _LISTEN:
            sockets[inode] = Socket(_label(near), listening=True, remote=not near[0].is_loopback)
        else:
            peer = ends.get((far, near))
            remote = peer is None and not far[0].is_loopback
            sockets[inode] = Socket(_label(far), listeners.get(far[1]) if peer == 0 else peer, False, remote, moved)
    return sockets


def _unix_sockets() -> dict[int, Socket]:
    request = struct.pack("BBxxIII8x", socket.AF_UNIX, 0, 0xFFFFFFFF, 0, _UNIX_SHOW)
    rows = {struct.unpack_from("I", reply, 4)[0]: (reply[2], _attributes(reply, 16)) for reply in _dump(request)}
    queued = {
        client: inode
        for inode, (_, extra) in rows.items()
        for (client,) in struct.iter_unpack("I", extra.get(_UNIX_BACKLOG, b""))
    }
    sockets = {}
    for inode, (state, extra) in rows.items():
        peer = struct.unpack("I", extra.get(_UNIX_PEER, bytes(4)))[0] or queued.get(inode)
        name = extra.get(_UNIX_NAME) or (rows[peer][1].get(_UNIX_NAME, b"") if peer in rows else b"")
        sockets[inode] = Socket(name.strip(b"\0").decode(errors="replace"), peer, state == _LISTEN)
    return sockets


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind = struct.unpack_from("IH", data, offset)
                if kind in (_DONE, _ERROR) or length < 16:
                    return
                yield data[offset + 16 : offset + length]
                offset += (length + 3) & ~3


def _attributes(reply: bytes, offset: int) -> dict[int, bytes]:
    found = {}
    while offset + 4 <= len(reply):
        length, kind = struct.unpack_from("HH", reply, offset)
        found[kind] = reply[offset + 4 : offset + length]
        offset += max(4, (length + 3) & ~3)
    return found


def _address(family: int, packed: bytes, port: int) -> _Address:
    if family == socket.AF_INET:
        return ipaddress.IPv4Address(packed[:4]), port
    host = ipaddress.IPv6Address(packed)
    return host.ipv4_mapped or host, port


def _label(address: _Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
