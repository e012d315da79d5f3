"""The messages between the two sides: one a line, as ``@gputop KIND RUN JSON``.

A shell's start-up files may print anything, so text without the mark is skipped.

    far to near:  ready, platform and missing while it loads; then
                  hello (how many runs it found), error (a text), beat (how many runs other users have),
                  hook (the time of the hook's event), and for one run: run, event, evidence
    near to far:  watch, beat, bye, hooked (the hook's output), and for one run: command
"""

from __future__ import annotations

import json
import os
import re
import selectors
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from gputop_tests.model import codec
from gputop_tests.model.settings import Settings

MARK = b"@gputop "
MAX_LINE_BYTES = codec.MAX_LINE_BYTES
# Even at four bytes a character, this much text fits in a line.
MAX_EVIDENCE_CHARACTERS = 900_000
MAX_HOOK_CHARACTERS = 300_000
CHUNK_BYTES = 65536
BEAT_EVERY_S = 1.0
# The far side gives up first, so that it no longer owns the run when its successor arrives.
STALE_AFTER_S, FAR_PATIENCE_S, NEAR_PATIENCE_S = 5.0, 15.0, 20.0

# Webhook URLs and the hook's command never leave the near side.
_FAR_SETTINGS = (
    "headless", "hang_after", "on_hang", "patience", "on_suspect", "housekeeping", "test_timeout", "deadline",
    "slow_factor", "readonly", "sysfs", "log", "hook_timeout",
)  # fmt: skip
_HEAD = re.compile(re.escape(MARK) + rb"([a-z-]{1,20}) (\d{1,9}) ")
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Message:
    kind: str
    # Numbered by the far side, for one connection. 0 when the message is about no run.
    run: int
    body: bytes

    def read(self, shape: type[_T]) -> _T:
        """Decode the body as ``shape``. Raises BadLine if it does not fit."""
        try:
            fields = json.loads(self.body)
        except (ValueError, RecursionError):
            raise codec.BadLine("not JSON") from None
        return codec.from_plain(shape, fields)


@dataclass(frozen=True, slots=True)
class Orders:
    """What the far side is to watch, and how."""

    pid: int | None
    # None on the first connection. Afterwards, the identity of the one run being watched, or empty if there is not
    # exactly one.
    identity: str | None
    watch_all: bool
    has_hook: bool
    # The _FAR_SETTINGS, as JSON.
    options: str

    @classmethod
    def of(cls, settings: Settings, pid: int | None, watch_all: bool) -> Orders:
        options = json.dumps({name: getattr(settings, name) for name in _FAR_SETTINGS}, default=str)
        return cls(pid, None, watch_all, bool(settings.hang_hook), options)

    def settings(self, out: Path) -> Settings:
        sent = Settings(**json.loads(self.options), out=out)
        paths = tuple(map(Path, sent.log))
        return sent._replace(sysfs=Path(sent.sysfs), log=paths, housekeeping=tuple(sent.housekeeping))


@dataclass(frozen=True, slots=True)
class RunInfo:
    """Announces a run. It is sent before the run's events."""

    # PID@START, the same for one run in every connection; the bare pid if the process has just gone.
    identity: str
    # When this connection was made, by the far side's clock. Earlier events are history that an owner retells.
    joined_at: float


@dataclass(frozen=True, slots=True)
class Evidence:
    """An evidence file. It is sent before the event that names it, and again whenever the file changes."""

    name: str
    text: str


def pack(kind: str, body: object = None, run: int = 0) -> bytes:
    """Encode one message. ``body`` is a dataclass, a plain value or an event's encoded line."""
    if not isinstance(body, bytes):
        body = json.dumps(body, default=codec.to_plain, ensure_ascii=kind != "evidence").encode() + b"\n"
    return b"%s%s %d %s" % (MARK, kind.encode(), run, body)


class Unpacker:
    """Cuts a stream into messages. A line over the limit is dropped whole, without being held in memory."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._overlong = False
        self.dropped = 0

    def feed(self, data: bytes) -> list[Message]:
        messages = []
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._add(end)
            if head := _HEAD.search(self._partial):
                messages.append(Message(head[1].decode(), int(head[2]), bytes(self._partial[head.end() :])))
            self._partial, self._overlong = bytearray(), False
        self._add(rest)
        return messages

    def _add(self, data: bytes) -> None:
        if not self._overlong and len(self._partial) + len(data) > MAX_LINE_BYTES:
            self._partial, self._overlong = bytearray(), True
            self.dropped += 1
        if not self._overlong:
            self._partial += data


class Channel:
    """Messages over two unbuffered pipes. It belongs to one thread, and other threads may call only ``send``."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        os.set_blocking(writer.fileno(), False)
        self._reader, self._writer = reader, writer
        self._sending = threading.Lock()
        self.unsent = bytearray()
        self.unpacker = Unpacker()
        self.has_ended = False

    def send(self, data: bytes) -> None:
        """Write as much as the pipe takes without blocking, and keep the rest for later."""
        with self._sending:
            self.unsent += data
            try:
                while self.unsent and (written := self._writer.write(self.unsent[:CHUNK_BYTES])):
                    del self.unsent[:written]
            except (OSError, ValueError):
                self.unsent.clear()

    def exchange(self, wait_s: float) -> list[Message]:
        """Wait up to ``wait_s`` for either pipe, go on sending, and return the messages that have come."""
        with selectors.PollSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            if self.unsent and not self._writer.closed:
                selector.register(self._writer, selectors.EVENT_WRITE)
            ready = [key.fileobj for key, _ in selector.select(wait_s)]
        self.send(b"")
        try:
            data = self._reader.read(CHUNK_BYTES) if self._reader in ready else None
        except OSError:
            data = b""
        self.has_ended |= data == b""
        return self.unpacker.feed(data or b"")

    def stop_sending(self) -> None:
        with self._sending:
            self._writer.close()
