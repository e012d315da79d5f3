"""The probe's end of the monitor's folder."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import protocol


class Channel:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        with open(self.path(protocol.SETTINGS)) as file:
            self.settings: dict[str, Any] = json.load(file)
        # Keep our own references, since tests patch modules and freeze clocks.
        self._write, self._chmod, self._now_ns = os.write, os.chmod, time.time_ns
        self._open, self._list, self._load = open, os.listdir, json.load
        self._encode = json.JSONEncoder(default=str, check_circular=False).encode
        self._path = self.path(protocol.CHANNEL)
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self.pid = os.getpid()

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def send(self, kind: str, *values: object) -> None:
        self.send_encoded(kind, "".join(["," + self._encode(value) for value in values]))

    def send_encoded(self, kind: str, values: str = "") -> None:
        # The first line feed keeps this line whole whatever a stray writer has left before it. The time is written
        # with an exponent, since formatting a float costs as much as the write.
        self._append(f'\n[{self.pid},"{kind}",{self._now_ns()}e-9{values}]\n'.encode())

    def sender(self, kind: str) -> Callable[[], None]:
        """Return a function that sends a ready-made message with no time, which is cheap enough for every test."""
        return partial(self._append, f'\n[{self.pid},"{kind}",0]\n'.encode())

    def _append(self, line: bytes) -> None:
        try:
            whole = self._write(self._fd, line) == len(line)
        except OSError:
            whole = False
        if not whole:
            self._fd = -1
            with contextlib.suppress(OSError):
                self._chmod(self._path, 0)

    def note(self, name: str) -> dict[str, Any] | None:
        try:
            with self._open(self.path(name)) as file:
                return dict(self._load(file))
        except (OSError, ValueError):
            return None

    def ended(self, pid: int, kind: str = protocol.ENDED) -> dict[str, Any] | None:
        """The monitor's note on why it killed that process, if it did."""
        return self.note(f"{kind}{pid}")

    def ended_in(self, session: int) -> list[dict[str, Any]]:
        """The notes on that session's processes that were killed or crashed."""
        try:
            names = self._list(self.folder)
        except OSError:
            return []
        notes = (self.note(name) for name in names if name.startswith((protocol.ENDED, protocol.CRASHED)))
        return [note for note in notes if note and note["session"] == session]
