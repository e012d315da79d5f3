"""Copies one of the command's output streams to where it belongs, and keeps its newest bytes for the engine."""

from __future__ import annotations

import codecs
import os
import select
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from gputop_tests.engine.target import Printout
from gputop_tests.model.whole_lines import WholeLines

# This module loads before the command starts, so it avoids imports that only annotations need.
if TYPE_CHECKING:
    from gputop_tests.recording.masking import Secrets

CHUNK_BYTES = 1 << 20
_SMALL_BYTES, _GATHER_S, _LONGEST_GATHER_S = 512, 0.01, 0.16
_DAEMON_SILENCE_S, _DAEMON_PATIENCE_S = 0.2, 1.0
_CATCH_UP_S = 0.5
_SELECT_LIMIT = 1024
_NOTHING = Printout()


class Tail:
    """The last bytes of a stream, in the chunks in which they came, so that a flood is never copied twice."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._kept = self._total = 0
        self._lock = threading.Lock()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lines = WholeLines()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            self._chunks.append(chunk)
            self._kept += len(chunk)
            self._total += len(chunk)
            while self._kept - len(self._chunks[0]) >= CHUNK_BYTES:
                self._kept -= len(self._chunks.popleft())

    def peek(self) -> bytes:
        with self._lock:
            return b"".join(self._chunks)

    def take(self, limit_bytes: int) -> Printout:
        with self._lock:
            chunks, total = self._chunks, self._total
            self._chunks, self._kept, self._total = deque(), 0, 0
        data = b""
        if chunks:
            data = (chunks[-1] if len(chunks[-1]) >= limit_bytes else b"".join(chunks))[-limit_bytes:]
        text = self._decoder.decode(data)
        return Printout(text, total - len(data), total, self._lines.completed_by(text))


def merged(out: Printout, err: Printout = _NOTHING) -> Printout:
    """Two pipes keep no order between them, so stderr goes after stdout's last full line."""
    lines, end, unfinished = out.text.rpartition("\n")
    text = lines + end + err.text + unfinished
    return Printout(
        text, out.skipped_bytes + err.skipped_bytes, out.total_bytes + err.total_bytes, out.lines + err.lines
    )


class _MaskedLog:
    """Masks secrets in the output that goes to a log file. Bytes that are not UTF-8 are kept as they are."""

    def __init__(self, fd: int, secrets: Secrets) -> None:
        self.fd = fd
        self._stream = secrets.stream()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def masked(self, chunk: bytes, is_last: bool) -> bytes:
        text = self._stream.feed(self._decoder.decode(chunk, is_last)) + (self._stream.finish() if is_last else "")
        return text.encode(errors="surrogateescape")


class Relay:
    def __init__(self, source: int, destination: int | None, tails: list[Tail]) -> None:
        self._source = source
        # The descriptor to copy to, or None to discard the output.
        self.destination = destination
        self.tails = tails
        # Output is masked for as long as this log is the destination.
        self._log: _MaskedLog | None = None
        self.mid_line = False
        # The write error that made us stop copying to the destination.
        self.failure: OSError | None = None
        # Held while a chunk is on its way, so that the destination can be changed between chunks.
        self.lock = threading.Lock()
        self._copied_bytes = 0
        self._draining = threading.Event()
        self._thread = threading.Thread(target=self._copy, name="relay", daemon=True)
        self._thread.start()

    def log_to(self, fd: int, secrets: Secrets, earlier: Tail) -> None:
        """Until ``destination`` is changed, copy to a file of the recording, starting with what ``earlier`` holds."""
        with self.lock:
            self.destination, self._log = fd, _MaskedLog(fd, secrets)
            self._write(memoryview(self._outgoing(earlier.peek())))

    def drain(self) -> None:
        """Wait for the end of the stream, unless a daemon keeps it open. A slow reader is waited for."""
        self._draining.set()
        enough_bytes = self._copied_bytes + 2 * CHUNK_BYTES
        give_up_at = time.monotonic() + _DAEMON_PATIENCE_S
        while self._thread.is_alive() and self._copied_bytes < enough_bytes:
            copied = self._copied_bytes
            self._thread.join(_DAEMON_SILENCE_S)
            with self.lock:
                unread = self._has_unread(0)
            if not unread and (copied == self._copied_bytes or time.monotonic() > give_up_at):
                break

    def catch_up(self) -> None:
        """Wait, briefly, until the tails hold all that has been printed."""
        give_up_at = time.monotonic() + _CATCH_UP_S
        while self._thread.is_alive() and (left_s := give_up_at - time.monotonic()) > 0:
            if self.lock.acquire(timeout=left_s):
                unread = self._has_unread(0)
                self.lock.release()
                if not unread:
                    return
                time.sleep(_GATHER_S / 2)

    def _copy(self) -> None:
        # Someone may be typing at a terminal. A log's reader does not mind getting a trickle of dots in batches.
        gather_s, longest_s = _GATHER_S, _GATHER_S if os.isatty(self._source) else max(_GATHER_S, _LONGEST_GATHER_S)
        # A chunk is read under the lock, so that it is always either in the stream or in the tails.
        while self._has_unread(None):
            with self.lock:
                chunk = self._read()
                if not chunk:
                    self._write(memoryview(self._outgoing(chunk, is_last=True)))
                    return
                for tail in self.tails:
                    tail.add(chunk)
                self._write(memoryview(self._outgoing(chunk)))
                self.mid_line = not chunk.endswith(b"\n")
                self._copied_bytes += len(chunk)
            if len(chunk) < _SMALL_BYTES:
                # Waking a reader for each dot costs the writer more than a trivial test does.
                self._draining.wait(gather_s)
            gather_s = min(2 * gather_s, longest_s) if len(chunk) < _SMALL_BYTES else _GATHER_S

    def _outgoing(self, chunk: bytes, is_last: bool = False) -> bytes:
        return self._log.masked(chunk, is_last) if self._log and self._log.fd == self.destination else chunk

    def _has_unread(self, wait_s: float | None) -> bool:
        # select takes no high descriptors, and on macOS poll takes no terminals.
        if self._source < _SELECT_LIMIT:
            return bool(select.select([self._source], [], [], wait_s)[0])
        waiter = select.poll()
        waiter.register(self._source, select.POLLIN)
        return bool(waiter.poll(wait_s and 1000 * wait_s))

    def _read(self) -> bytes:
        """A terminal's end shows as an error."""
        try:
            return os.read(self._source, CHUNK_BYTES)
        except OSError:
            return b""

    def _write(self, data: memoryview) -> None:
        while data and self.destination is not None:
            try:
                data = data[os.write(self.destination, data) :]
            except BlockingIOError:
                select.select([], [self.destination], [])
            except OSError as error:
                # Reading on keeps the run from blocking, or dying of SIGPIPE.
                self.failure, self.destination = error, None
