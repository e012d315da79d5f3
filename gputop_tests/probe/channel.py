"""The probe's end of the monitor's folder."""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from . import protocol

# No test opens a file with just these flags, so they tell our descriptor from another that has taken its number.
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_ASYNC
_GET_FLAGS, _SPARE_DESCRIPTORS = fcntl.F_GETFL, 16


class PrivateFile:
    """A file to append to. Tests may close every descriptor and reuse the numbers, so it is checked and reopened."""

    def __init__(self, path: str, flags: int = 0) -> None:
        self.path = path
        # Keep our own references, since tests patch modules.
        self._write, self._control, self._open, self._close = os.write, fcntl.fcntl, os.open, os.close
        self._lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) - _SPARE_DESCRIPTORS
        self.on_reopen: Callable[[], object] = lambda: None
        # Called once a write has failed. Nothing is written after the gap.
        self.on_gap: Callable[[], object] = lambda: None
        self._has_gap = False
        self._reopen(flags)

    def append(self, data: bytes) -> None:
        # This runs several times a test, so the usual case makes no further call, and calls only locals.
        control, write = self._control, self._write
        try:
            fd = self._fd if control(self._fd, _GET_FLAGS) == self._flags else -1
        except OSError:
            fd = -1
        try:
            if self._has_gap or write(fd if fd >= 0 else self._replace(), data) == len(data):
                return
        except OSError:
            pass
        self.give_up()

    def give_up(self) -> None:
        self._has_gap = True
        with contextlib.suppress(OSError):
            self.on_gap()

    def descriptor(self) -> int:
        self.append(b"")
        if self._has_gap:
            raise OSError("it cannot be opened again")
        return self._fd

    def _replace(self) -> int:
        self._reopen()
        self.on_reopen()
        return self._fd

    def _reopen(self, flags: int = 0) -> None:
        self._fd = low = self._open(self.path, _FLAGS | flags, 0o600)
        # faulthandler writes with no check, so use a number that the tests' files are the last to take.
        with contextlib.suppress(OSError):
            self._fd = self._control(low, fcntl.F_DUPFD_CLOEXEC, self._lowest)
            self._close(low)
        self._flags = self._control(self._fd, fcntl.F_GETFL)


class Channel:
    """``session`` is that of the xdist controller, in one of its workers."""

    def __init__(self, folder: str, session: int = 0) -> None:
        self.folder, self.is_xdist_worker = folder, bool(session)
        with open(self.path(protocol.SETTINGS)) as file:
            self.settings: dict[str, Any] = json.load(file)
        # Keep our own references, since tests patch modules. Libraries that mock time in C leave this clock alone.
        self.now_ns = time.perf_counter_ns
        self._open, self._list, self._load = open, os.listdir, json.load
        self._encode = json.JSONEncoder(default=str, check_circular=False).encode
        self._is_spare = not self._reaches_channel()
        self.file = PrivateFile(self.path(protocol.SPARE_CHANNEL if self._is_spare else protocol.CHANNEL))
        self.file.on_gap, self._append = partial(os.chmod, self.file.path, 0), self.file.append
        self.pid = os.getpid()
        # The monitor's pid, or 0 where that number means another process.
        self.monitor: int = self.settings["monitor"] if protocol.pid_namespace() == self.settings["namespace"] else 0
        chosen = session // protocol.KEYS_PER_NAMESPACE or 1 + int.from_bytes(os.urandom(3), "big")
        # Added to a pid, this gives its key.
        self.offset = 0 if self.monitor else chosen * protocol.KEYS_PER_NAMESPACE

    @property
    def key(self) -> int:
        return self.offset + self.pid

    def _reaches_channel(self) -> bool:
        with contextlib.suppress(OSError):
            found = os.stat(self.path(protocol.CHANNEL))
            return bool([found.st_dev, found.st_ino] == self.settings["channel"])
        return False

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def phase_slot(self) -> memoryview | None:
        """This process's slot, if it can be reached."""
        with contextlib.suppress(OSError, ValueError):
            if self.monitor and not self._is_spare:
                return _mapped_byte(self.path(protocol.PHASE_SLOTS), self.pid)
        return None

    def send(self, kind: str, *values: object) -> None:
        self._append(self.template(kind, len(values)) % (self.now_ns(), *(self._encode(v).encode() for v in values)))

    def template(self, kind: str, count: int) -> bytes:
        """A message that lacks its time in nanoseconds, and that many values in JSON."""
        # The first line feed keeps this line whole whatever a stray writer has left before it. The time is written
        # with an exponent, since formatting a float costs as much as the write.
        return f'\n[{self.key},"{kind}",%de-9{",%b" * count}]\n'.encode()

    def line(self, kind: str) -> bytes:
        """A whole message with no time, which is cheap enough for every test."""
        return self.template(kind, 0).replace(b"%de-9", b"0")

    def note(self, name: str) -> dict[str, Any] | None:
        try:
            with self._open(self.path(name)) as file:
                return dict(self._load(file))
        except (OSError, ValueError):
            return None

    def ended(self, pid: int, kind: str = protocol.ENDED) -> dict[str, Any] | None:
        """The monitor's note on why it killed that process, if it did."""
        return self.note(f"{kind}{self.offset + pid}")

    def ended_in(self, session: int) -> list[dict[str, Any]]:
        """The notes on that session's processes that were killed, crashed or retired."""
        try:
            names = self._list(self.folder)
        except OSError:
            return []
        notes = (
            self.note(name) for name in names if name.startswith((protocol.ENDED, protocol.CRASHED, protocol.RETIRED))
        )
        return [note for note in notes if note and note["session"] == session]


# A mapping is kept for good. Freeing it would close its descriptor, whose number a test may have taken by then.
@lru_cache(maxsize=None)
def _mapped_byte(path: str, position: int) -> memoryview:
    within = position % mmap.ALLOCATIONGRANULARITY
    with open(path, "r+b", buffering=0) as file:
        return memoryview(mmap.mmap(file.fileno(), within + 1, offset=position - within))[within:]
