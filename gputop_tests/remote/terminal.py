"""Lends the terminal to one host at a time, for a password or a host key, until the TUI takes it."""

from __future__ import annotations

import contextlib
import os
import termios
import threading


class Terminal:
    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.is_free = False
        with contextlib.suppress(OSError, termios.error):
            self._modes = termios.tcgetattr(0)
            # A prompt would stop a job that runs in the background.
            self.is_free = os.tcgetpgrp(0) == os.getpgrp()

    def take_if_idle(self) -> bool:
        """Take the terminal for the TUI, unless a host is prompting on it. No host may prompt afterwards."""
        if not self.turn.acquire(blocking=False):
            return False
        self.is_free = False
        self.turn.release()
        return True

    def close(self) -> None:
        """Restore the terminal if a prompt is open, so that Ctrl-C at a password prompt does not leave the echo off."""
        if self.is_free and self.turn.locked():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
