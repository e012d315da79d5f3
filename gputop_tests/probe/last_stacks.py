"""Leaves a worker's stacks behind when SIGTERM ends it.

Some CI services cancel a job from its youngest process up, so a worker is dead before the monitor hears of the cancel.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

from . import protocol
from .channel import Channel


def leave_stacks_on_sigterm(channel: Channel) -> None:
    """Write the stacks on SIGTERM. The process still dies of it, and a test's own handler still replaces this one."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        fd = os.open(channel.path(f"{protocol.STACKS}{channel.pid}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(signal.SIGTERM, fd, all_threads=True, chain=True)
        os.register_at_fork(after_in_child=_withdraw)


def _withdraw() -> None:
    # Unregistering would also remove a test's own handler.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)
