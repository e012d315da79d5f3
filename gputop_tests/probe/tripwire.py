"""A worker that the monitor is ending must not go on to report its test, or start another."""

from __future__ import annotations

import os
import signal

from . import protocol
from .channel import Channel


class Tripwire:
    """A SIGTERM handler can end the stuck wait. The test would then be reported twice, or pass."""

    def __init__(self, channel: Channel) -> None:
        self._note = os.fsencode(channel.path(f"{protocol.ENDED}{channel.pid}"))
        self._exists, self._pid = os.access, channel.pid

    def check(self, _report: object) -> None:
        if self._exists(self._note, os.F_OK):
            os.kill(self._pid, signal.SIGKILL)
