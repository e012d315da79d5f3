"""The terminal interface. Importing this package is cheap; Textual is loaded by ``show``."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence

from gputop_tests.model.ports import Feed

# A plain flag, since a signal handler must take no lock.
_closing = False


def show(feeds: Callable[[], Sequence[Feed]], *, owns_run: bool = False, waiting: str = "") -> None:
    """Run the TUI on the main thread until it closes. If it crashes, the terminal is restored and the error raised.

    ``feeds`` is called about once a second and must not block. ``waiting`` is shown while there is none.
    With ``owns_run`` the TUI closes when the run ends, and quitting asks whether to stop the run.
    """
    global _closing
    thresholds = gc.get_threshold()
    # Drawing makes many short-lived objects, and each full collection that they set off delays a key by 60 ms.
    gc.set_threshold(50_000, 20, 50)
    try:
        from gputop_tests.tui.app import MonitorApp
        from gputop_tests.tui.terminal import run_in_terminal

        run_in_terminal(MonitorApp(feeds, owns_run=owns_run, waiting=waiting), lambda: _closing)
    finally:
        _closing = False
        gc.set_threshold(*thresholds)


def close() -> None:
    """Make ``show`` return, even if it has yet to start. Safe in a signal handler and on any thread."""
    global _closing
    _closing = True
