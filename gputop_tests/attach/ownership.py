"""A run has one owner: the monitor that holds the Unix socket named after the run's top process.

On Linux the name is abstract, so it vanishes with its holder. Anyone can connect to such a name or take it, which is
why each side checks who the other is before it reads or writes.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import struct
import sys
from dataclasses import dataclass

import psutil

from gputop_tests.sources.host.discovery import our_line
from gputop_tests.sources.proc import procfs

_ABSTRACT = sys.platform == "linux"
_NAME = re.compile(r" @(gputop-tests-\d+-(\d+)-\d+)$", re.MULTILINE)
_CONNECT_S = 1.0


@dataclass(frozen=True)
class Owner:
    # None when the owner cannot be joined: it is another user's, in another network namespace, or not answering.
    connection: socket.socket | None = None
    # The owner's own pid, if known.
    pid: int | None = None


def claim(pid: int) -> socket.socket | None:
    """Claim the run by binding its name. Return the listening socket, or None when the name cannot be taken."""
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        if address := _address(pid):
            if not _ABSTRACT and os.path.exists(address) and _owner_of(pid) is None:
                os.unlink(address)
            listener.bind(address)
            listener.listen(16)
            return listener
    listener.close()
    return None


def release(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        if not _ABSTRACT:
            os.unlink(listener.getsockname())
    # Closing alone would leave the socket open for as long as a thread waits in accept.
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    listener.close()


def find_owner(pid: int) -> Owner | None:
    """Find the owner of this run, of a run that contains it, or of a run inside it.

    A monitor whose run contains our own process does not count.
    """
    related, ours = [pid], our_line()
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        related += [each.pid for each in (*process.parents(), *process.children(recursive=True))]
    if owner := next(filter(None, (_owner_of(each) for each in related if each not in ours)), None):
        return owner
    elsewhere = procfs.link(f"/proc/{pid}/ns/net") != procfs.link("/proc/self/ns/net")
    names = {name for name, _ in _NAME.findall(procfs.read_all(f"/proc/{pid}/net/unix"))} if elsewhere else set()
    return Owner() if names and any(_name(each) in names for each in related) else None


def owned_pids() -> set[int]:
    """The runs in our own PID namespace that have an owner."""
    return {int(pid) for name, pid in _NAME.findall(procfs.read_all("/proc/net/unix")) if _name(int(pid)) == name}


def admits(connection: socket.socket) -> bool:
    """Whether a viewer may read the run and act on it."""
    return _peer(connection)[1] in (0, os.geteuid())


def _owner_of(pid: int) -> Owner | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_S)
    owner = None
    with contextlib.suppress(OSError, psutil.Error):
        if address := _address(pid):
            try:
                connection.connect(address)
            except (BlockingIOError, TimeoutError):
                # Whoever holds the name has stopped taking calls, and so cannot be checked.
                connection.close()
                return Owner()
            monitor, user = _peer(connection)
            # Anyone else who holds the name is an impostor.
            if user in (0, os.geteuid(), psutil.Process(pid).uids().real):
                if os.geteuid() in (0, user):
                    return Owner(connection, monitor or None)
                owner = Owner(None, monitor or None)
    connection.close()
    return owner


def _peer(connection: socket.socket) -> tuple[int, int]:
    """Return the pid (0 if unknown) and the user id of the process at the other end."""
    if sys.platform == "linux":
        pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, user
    # LOCAL_PEERCRED gives a struct xucred.
    return 0, struct.unpack_from("II", connection.getsockopt(0, 1, 76))[1]


def _name(pid: int) -> str | None:
    """Return the name of a run's socket, or None if the process is gone.

    The name is the same inside a container and outside, and differs for a later process with the same pid.
    """
    if sys.platform != "linux":
        try:
            return f"gputop-tests-0-{pid}-{psutil.Process(pid).create_time():.0f}"
        except psutil.Error:
            return None
    namespace, fields = procfs.link(f"/proc/{pid}/ns/pid")[5:-1] or "0", procfs.stat(f"/proc/{pid}")
    return f"gputop-tests-{namespace}-{procfs.inner_id(pid)}-{fields[procfs.STARTED]}" if fields else None


def _address(pid: int) -> str | None:
    name = _name(pid)
    if name is None or _ABSTRACT:
        return name and f"\0{name}"
    # Not TMPDIR, which differs between a job and a login of the same user.
    folder = f"/tmp/gputop-tests-{os.geteuid()}"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return f"{folder}/{name}" if private else None
