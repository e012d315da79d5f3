"""A viewer's side of the owner's socket."""

from __future__ import annotations

import contextlib
import json
import select
import socket

from gputop_tests.model import codec
from gputop_tests.model.events import Event
from gputop_tests.model.ports import Command


class OwnerLine:
    """A connection to the run's owner. ``attended`` means that a person is looking, so the owner samples more often."""

    def __init__(self, connection: socket.socket, attended: bool) -> None:
        self._connection = connection
        self._connection.setblocking(False)
        self._partial = b""
        self._write({"attended": attended})

    def read(self, wait_s: float) -> list[Event] | None:
        """Return the new events, or None once the owner has gone.

        Lines that are too long, damaged or of an unknown type are skipped.
        """
        try:
            waiter = select.poll()
            waiter.register(self._connection, select.POLLIN)
            if not waiter.poll(1000 * wait_s):
                return []
            data = self._connection.recv(256 * 1024)
        except BlockingIOError:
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
