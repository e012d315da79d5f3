"""Runs the app on a real terminal, which may stall or vanish at any moment without holding up the monitor."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, cast

from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver

from gputop_tests.tui.app import MonitorApp

# Textual takes these over and does not give them back.
_BORROWED_SIGNALS = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH, signal.SIGTTOU, signal.SIGTTIN)
# Once asked to close, how long to wait for a terminal that takes no output.
_LAST_WRITE_S = 2.0


class Terminal:
    """Does the I/O for Textual, whose own writer blocks for ever after an error and whose reader spins at EOF."""

    def __init__(self, closing: Callable[[], bool]) -> None:
        self._closing = closing
        self.gone = False
        self.input, self._output = _open(0), _open(1)

    def write(self, text: str) -> None:
        data, blocked_at = memoryview(text.encode("utf-8", "replace")), time.monotonic()
        while data and not self.gone:
            try:
                data, blocked_at = data[os.write(self._output, data) :], time.monotonic()
            except BlockingIOError:
                select.select([], [self._output], [], 0.2)
                self.gone |= self._closing() and time.monotonic() - blocked_at > _LAST_WRITE_S
            except OSError:
                self.gone = True

    def flush(self) -> None:
        """Nothing is buffered."""

    def read(self, timeout_s: float) -> bytes:
        if not select.select([self.input], [], [], timeout_s)[0]:
            return b""
        try:
            data = os.read(self.input, 4096)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.gone |= not data
        return data

    def close(self) -> None:
        os.close(self.input)
        os.close(self._output)


def _open(standard: int) -> int:
    """Open the terminal afresh, so that making it non-blocking does not affect the shell's file description."""
    for each in (standard, 1, 2, 0, None):
        with contextlib.suppress(OSError):
            return os.open("/dev/tty" if each is None else os.ttyname(each), os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    # It belongs to another user, or has just hung up, which the first read or write will tell.
    return os.dup(standard)


def _driver_for(terminal: Terminal) -> type[LinuxDriver]:
    class Driver(LinuxDriver):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self._file = cast(Any, terminal)
            self.fileno, self.input_tty = terminal.input, True

        def run_input_thread(self) -> None:
            parser, decoder = XTermParser(), codecs.getincrementaldecoder("utf-8")("ignore")
            while not (self.exit_event.is_set() or terminal.gone):
                text = decoder.decode(terminal.read(0.1))
                for message in (*(parser.feed(text) if text else ()), *parser.tick()):
                    self.process_message(message)

    return Driver


def run_in_terminal(app: MonitorApp, closing: Callable[[], bool]) -> None:
    terminal, loop = Terminal(closing), asyncio.new_event_loop()
    handlers = {number: signal.getsignal(number) for number in _BORROWED_SIGNALS}
    app.driver_class = _driver_for(terminal)
    app.must_close = lambda: closing() or terminal.gone
    try:
        app.run(loop=loop)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        loop.close()
        terminal.close()
    if app.crash and not terminal.gone:
        raise app.crash
