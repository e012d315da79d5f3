"""The socket over which a run's owner sends each viewer the run's events from the start, and takes its commands.

A viewer sends lines of JSON: {"attended": bool}, then commands. It gets events, with a ``link`` event where the past
ends. Each viewer has threads of its own, so that a slow one never holds up the engine.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import json
import os
import queue
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from gputop_tests.attach import ownership
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.target import Target
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.state import RunState
from gputop_tests.model.thinning import Thinning
from gputop_tests.recording import layout

MAX_COMMAND_BYTES = 256 * 1024
MAX_VIEWERS = 16
# A viewer this many events behind misses samples and output, and one that is further behind is dropped.
_THIN_FROM, _DROP_FROM = 50, 20_000
_GREETING_S, _FAREWELL_S = 10.0, 1.0
# Ctrl-C for the run belongs to the terminal that started it.
_ALLOWED = ("dump", "kill", "focus", "input")
_TIME = re.compile(rb'"time":(\d+(?:\.\d+)?)')


def serve(
    target: Target, journal: Journal, send: Callable[[Command], None], listener: socket.socket | None = None
) -> None:
    """Become the run's owner, until the journal closes. ``listener`` is for a caller that has made the claim."""
    if listener := listener or ownership.claim(target.pid):
        journal.sinks.append(_Server(listener, journal, send))


class _Server:
    def __init__(self, listener: socket.socket, journal: Journal, send: Callable[[Command], None]) -> None:
        self._listener = listener
        self._journal = journal
        self._send = send
        self._seats = threading.Semaphore(MAX_VIEWERS)
        self._viewers: list[_Viewer] = []
        self._closed = False
        threading.Thread(target=self._accept, name="owner", daemon=True).start()

    def handle(self, event: ev.Event, state: RunState) -> None:
        pass

    def close(self) -> None:
        self._closed = True
        # The name is free before the viewers learn that we have gone, so that one of them can take over.
        ownership.release(self._listener)
        give_up_at = time.monotonic() + _FAREWELL_S
        for viewer in self._viewers:
            viewer.finish(give_up_at)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection = self._listener.accept()[0]
                if ownership.admits(connection) and self._seats.acquire(blocking=False):
                    threading.Thread(target=self._listen, args=(connection,), name="viewer", daemon=True).start()
                else:
                    connection.close()
            except (OSError, RuntimeError):
                time.sleep(0.2)

    def _listen(self, connection: socket.socket) -> None:
        viewer = _Viewer(connection)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            connection.settimeout(_GREETING_S)
            lines = iter(partial(connection.makefile("rb").readline, MAX_COMMAND_BYTES), b"")
            attended = json.loads(next(lines, b""))["attended"] is True
            connection.settimeout(None)
            self._journal.call(partial(self._seat, viewer, attended))
            for line in lines:
                command = codec.from_plain(Command, json.loads(line))
                if command.action in _ALLOWED:
                    self._send(command)
        viewer.hang_up()
        self._journal.call(partial(self._unseat, viewer))
        self._seats.release()

    def _seat(self, viewer: _Viewer, attended: bool) -> None:
        if self._closed:
            viewer.hang_up()
            return
        viewer.start(story_so_far(self._journal, with_samples=attended))
        self._viewers.append(viewer)
        (self._journal.viewers if attended else self._journal.sinks).append(viewer)

    def _unseat(self, viewer: _Viewer) -> None:
        for each in (self._viewers, self._journal.viewers, self._journal.sinks):
            if viewer in each:
                each.remove(viewer)


class _Viewer:
    """A sink that queues events for one viewer, and writes them to its socket on another thread."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._events: queue.SimpleQueue[ev.Event | None] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None
        self._thinning = Thinning()
        self._gone = False

    def start(self, past: Iterator[bytes]) -> None:
        self._events.put(ev.Link(connected=True))
        self._writer = threading.Thread(target=self._write, args=(past,), name="viewer", daemon=True)
        self._writer.start()

    def handle(self, event: ev.Event, state: RunState) -> None:
        behind = self._events.qsize()
        if behind >= _DROP_FROM:
            self.hang_up()
        elif not self._gone and (passed := self._thinning.passed(event, behind >= _THIN_FROM)):
            self._events.put(passed)

    def close(self) -> None:
        """Do nothing, because the server ends the connection with ``finish``."""

    def finish(self, give_up_at: float) -> None:
        self._events.put(None)
        if self._writer:
            self._writer.join(max(0.0, give_up_at - time.monotonic()))
        self.hang_up()

    def hang_up(self) -> None:
        if not self._gone:
            self._gone = True
            self._events.put(None)
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            self._connection.close()

    def _write(self, past: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError, ValueError), self._connection.makefile("wb", 64 * 1024) as stream:
            stream.writelines(past)
            while event := self._events.get():
                stream.write(codec.encode(event))
                if self._events.empty():
                    stream.flush()
        self.hang_up()


def story_so_far(journal: Journal, with_samples: bool) -> Iterator[bytes]:
    """Return the run's events so far, as encoded lines.

    Call this on the engine's thread, which fixes where the lines end. Any thread may then iterate over them.
    """
    state, folder = journal.state, journal.recorder.folder
    journal.recorder.flush()
    files = {}
    names = (layout.EVENTS, layout.SAMPLES, layout.OUTPUT) if with_samples else (layout.EVENTS,)
    if folder and not any(notice.kind == "recording" for notice in state.notices):
        for name in names:
            with contextlib.suppress(OSError):
                file = open(folder / name, "rb")  # noqa: SIM115
                files[name] = _lines(file, os.fstat(file.fileno()).st_size)
    captured = [each for pieces in journal.recorder.captured.values() for each in pieces] if with_samples else []
    unrecorded = map(codec.encode, sorted(captured, key=lambda each: each.time))
    if layout.EVENTS not in files:
        return itertools.chain(map(codec.encode, _present(state)), unrecorded)
    return heapq.merge(
        *files.values(), unrecorded, key=lambda line: float(found[1]) if (found := _TIME.search(line)) else 0.0
    )


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    with file:
        while size > 0 and (line := file.readline(size)).endswith(b"\n"):
            size -= len(line)
            yield line


def _present(state: RunState) -> list[ev.Event]:
    """Return events that describe the current state, for when there is no recording to take the past from."""
    events: list[ev.Event | None] = [state.start, *state.notices]
    for worker in (each for each in state.workers.values() if not each.ended):
        events += [worker.start, worker.running, worker.stack, worker.incident.event if worker.incident else None]
    return [event for event in events if event]


class OwnerLine:
    """A connection to the run's owner. ``attended`` means that a person is looking, so the owner samples more often."""

    def __init__(self, connection: socket.socket, attended: bool) -> None:
        self._connection = connection
        self._partial = b""
        self._write({"attended": attended})

    def read(self, wait_s: float) -> list[ev.Event] | None:
        """Return the new events, or None once the owner has gone.

        Lines that are too long, damaged or of an unknown type are skipped.
        """
        try:
            self._connection.settimeout(wait_s)
            data = self._connection.recv(256 * 1024)
        except TimeoutError:
            return []
        except (OSError, ValueError):
            return None
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > codec.MAX_LINE_BYTES:
            self._partial = b""
        events = []
        for line in lines:
            with contextlib.suppress(codec.BadLine):
                events.append(codec.decode(line))
        return [event for event in events if event] if data else None

    def send(self, command: Command) -> None:
        self._write(codec.to_plain(command))

    def close(self) -> None:
        self._connection.close()

    def _write(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")
