"""Reads a recording that is finished, damaged or still growing."""

from __future__ import annotations

import contextlib
import errno
import heapq
import os
import stat
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from gputop_tests.model import codec
from gputop_tests.model.errors import UserError
from gputop_tests.model.events import Event, RunStart
from gputop_tests.recording import layout

ALL_FILES = (layout.EVENTS, layout.SAMPLES, layout.OLDER_OUTPUT, layout.OUTPUT)
MAX_EVIDENCE_BYTES = 4 * 1024 * 1024


class Recording:
    def __init__(self, folder: Path, files: Sequence[str] = ALL_FILES) -> None:
        self.folder = folder
        self._files = files
        # How far each file has been read. The key is its inode, since the output file is renamed when it is full.
        self._offsets: dict[int, int] = {}
        self.damaged_lines = 0
        # A file ends in the middle of a line: it is still being written, or its writer was killed.
        self.torn = False
        try:
            _open(self.folder / layout.EVENTS).close()
        except OSError as error:
            raise UserError(f"Cannot read the recording in {folder}: {error.strerror}.") from None

    def read(self) -> Iterator[Event]:
        """The events that earlier calls have not returned, in order of time."""
        self.torn = False
        return heapq.merge(*map(self._read_file, self._files), key=lambda event: event.time)

    def evidence(self, name: str | None) -> str | None:
        """The text of an evidence file, or None. The name comes from an event, so one outside the folder is refused."""
        try:
            path = (self.folder / (name or "")).resolve()
            if not path.is_relative_to(self.folder.resolve()) or not path.is_file():
                return None
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(MAX_EVIDENCE_BYTES)
        except (OSError, ValueError, RuntimeError):
            return None

    def _read_file(self, name: str) -> Iterator[Event]:
        try:
            file = _open(self.folder / name)
        except OSError:
            return
        with file:
            status = os.fstat(file.fileno())
            offset = self._offsets.get(status.st_ino, 0)
            offset = file.seek(offset if offset <= status.st_size else 0)
            while line := file.readline(codec.MAX_LINE_BYTES):
                try:
                    event = None if line.isspace() else codec.decode(line)
                except codec.BadLine:
                    if not line.endswith(b"\n") and len(line) < codec.MAX_LINE_BYTES:
                        self.torn = True
                        return
                    self.damaged_lines += 1
                    event = None
                offset += len(line)
                self._offsets[status.st_ino] = offset
                if event is not None:
                    yield event


def _open(path: Path) -> BinaryIO:
    """Open a regular file. A FIFO or a device in its place could keep a reader for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, f"{path.name} is not a regular file")
    return path.open("rb")


def start_of(folder: Path) -> RunStart | None:
    return next((event for event in _opening(folder) if isinstance(event, RunStart)), None)


def evidence_in(out: str, name: str | None) -> str | None:
    """The text of an evidence file in the folder that a RunStart names, or None."""
    with contextlib.suppress(UserError, ValueError):
        return Recording(Path(out)).evidence(name) if out else None
    return None


def began_at(folder: Path) -> float:
    """The time of a recording's first event, or 0 if none can be read."""
    return next((event.time for event in _opening(folder)), 0.0)


def _opening(folder: Path) -> Iterator[Event]:
    """The first few events, since a warning can come before the start."""
    with contextlib.suppress(OSError), _open(folder / layout.EVENTS) as file:
        for line in islice(iter(partial(file.readline, codec.MAX_LINE_BYTES), b""), 20):
            with contextlib.suppress(codec.BadLine):
                yield from filter(None, [codec.decode(line)])
