"""The run that is being watched."""

from __future__ import annotations

import time
from typing import NamedTuple


class Printout(NamedTuple):
    """What the run printed since it was last asked: the newest part as text, and the size of it all."""

    text: str = ""
    skipped_bytes: int = 0
    total_bytes: int = 0
    # The lines that it has finished, for the runners. No line has text of another stream in it.
    lines: str = ""


class Target:
    """The watched run.

    This base class is a run that someone else started, which has ended when its root process has.
    """

    mode = "attach"
    # The subreaper that adopts the run's orphans.
    keeper: int | None = None
    # The root's exit code, negative for a signal. It is known only if we started the run.
    exit_code: int | None = None
    # The command is a launcher of ranks, and can be started again.
    regroups = False

    def __init__(self, pid: int, command: tuple[str, ...], cwd: str) -> None:
        self.pid = pid
        self.command = command
        self.cwd = cwd
        # The Unix time at which it was started, or attached to.
        self.began = time.time()

    def has_ended(self, root_is_alive: bool) -> bool:
        return not root_is_alive

    def take_output(self, limit_bytes: int) -> Printout:
        """Return what the run has printed since the last call, without blocking."""
        return Printout()

    def catch_up(self) -> None:
        """Wait, briefly, until ``take_output`` can give all that has been printed."""

    def drain(self) -> None:
        """The run has ended: wait, briefly, for the last of its output."""

    def signal(self, number: int) -> None:
        """Pass on a signal that the monitor received in the run's place."""

    def type(self, text: str) -> None:
        """Type into the run's terminal."""
