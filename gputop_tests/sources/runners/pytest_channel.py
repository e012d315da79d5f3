"""The monitor's end of the files to which pytest's probes write."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import stat
from collections.abc import Iterator

from gputop_tests.probe import protocol

MAX_LINE_BYTES = 4 * 1024 * 1024
_FREED_AT_ONCE_BYTES = 1 << 20
_BOUNDARY = re.compile(rb'^\[(\d{1,20}),"(?!clue|properties)', re.MULTILINE)


class Channels:
    def __init__(self, folder: str) -> None:
        self._files = [_File(os.path.join(folder, each)) for each in (protocol.CHANNEL, protocol.SPARE_CHANNEL)]
        # By pid. It is empty where there is no such file.
        self.phase_slots: mmap.mmap | bytes = b""
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, protocol.PHASE_SLOTS), "rb") as file:
            self.phase_slots = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def lines(self) -> Iterator[bytes]:
        for each in self._files:
            yield from each.lines()

    def keys_with_news(self) -> set[int]:
        """The processes that have moved on, according to lines that are still unread."""
        return {int(key) for each in self._files for key in _BOUNDARY.findall(each.unread())}

    @property
    def have_a_gap(self) -> bool:
        return not all(os.fstat(each.fd).st_mode & stat.S_IWUSR for each in self._files)

    def close(self) -> None:
        for each in self._files:
            os.close(each.fd)
        if isinstance(self.phase_slots, mmap.mmap):
            self.phase_slots.close()


class _File:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR)
        self._read_bytes = self._freed_bytes = 0
        self._partial = b""

    def unread(self) -> bytes:
        size = max(0, os.fstat(self.fd).st_size - self._read_bytes)
        return self._partial + os.pread(self.fd, size, self._read_bytes)

    def lines(self) -> Iterator[bytes]:
        while chunk := os.pread(self.fd, 1 << 16, self._read_bytes):
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            if len(self._partial) > MAX_LINE_BYTES:
                self._partial = b""
            self._read_bytes += len(chunk)
            yield from filter(None, lines)
        while self._read_bytes - self._freed_bytes >= _FREED_AT_ONCE_BYTES:
            # Free the part that has been read, since the file grows with every test.
            with (
                contextlib.suppress(OSError, AttributeError, ValueError),
                mmap.mmap(self.fd, _FREED_AT_ONCE_BYTES, offset=self._freed_bytes) as done,
            ):
                done.madvise(mmap.MADV_REMOVE)
            self._freed_bytes += _FREED_AT_ONCE_BYTES
