"""Starts the command for ``run``. The engine is loaded afterwards, so that the command starts as early as possible."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

from gputop_tests.alerts.streams import say, wants_tui
from gputop_tests.attach.signals import CANCELLING, PASSED_ON, on_signals
from gputop_tests.launch.command import Launched, LaunchError, initial_environment
from gputop_tests.launch.injection import ProbeFolder
from gputop_tests.launch.quarantine import read_entries
from gputop_tests.model import exit_codes
from gputop_tests.model.settings import Settings
from gputop_tests.probe import launchers, protocol


def run(command: list[str], settings: Settings) -> int:
    _open_standard_streams()
    with_tui = wants_tui(settings)
    settings = settings._replace(headless=not with_tui)
    environment = initial_environment() | {protocol.MONITOR_VARIABLE: str(os.getpid())}
    budgets = ("kill" in (settings.on_hang, settings.on_suspect), settings.test_timeout, settings.slow_factor)
    may_kill = not settings.readonly and (with_tui or any(budgets))
    quarantine = (str(settings.quarantine), read_entries(settings.quarantine)) if settings.quarantine else None
    probe, problem = None, ""
    try:
        probe = ProbeFolder(may_kill, bool(settings.max_hangs), quarantine)
        probe.inject(environment)
    except OSError as error:
        problem = f"Cannot set up the pytest probe in the temporary folder: {error}. Watching from outside instead."

    early: list[int] = []
    on_signals(early.append, CANCELLING + PASSED_ON)
    try:
        regrouping = None
        if probe and may_kill and launchers.is_launcher(command):
            from gputop_tests.launch import regroup

            regrouping = regroup.wrapped(command, probe.path)
        target = Launched(regrouping or command, environment, with_tui, probe.path if probe else None)
        target.command, target.regroups = tuple(command), bool(regrouping)
    except LaunchError as error:
        say(str(error))
        return exit_codes.NOT_FOUND if error.not_found else exit_codes.CANNOT_RUN

    try:
        # The engine loads while the command starts.
        with _never_garbage():
            from gputop_tests.launch.watching import watch

        return watch(target, settings, probe, with_tui, early, problem)
    except Exception as error:
        return _see_out_unwatched(target, error)
    finally:
        target.close()
        if probe and target.exit_code is not None:
            probe.remove()


@contextlib.contextmanager
def _never_garbage() -> Iterator[None]:
    """Exempt the modules imported in this block from garbage collection.

    Searching them for cycles would take a tenth of the import time, and most of the time to exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # A tick makes thousands of objects and hardly a cycle.
        gc.set_threshold(50_000)
        gc.enable()


def _see_out_unwatched(target: Launched, error: Exception) -> int:
    """After the monitor has failed, keep passing on signals and output until the command ends."""
    say(f"the monitor failed ({error!r}). The command runs on.")
    on_signals(target.signal, CANCELLING + PASSED_ON)
    if target.relays[0].destination is None:
        target.relays[0].destination = 1
    target.wait()
    target.drain()
    return exit_codes.MONITOR_FAILED


def _open_standard_streams() -> None:
    """Open /dev/null on any closed standard stream, or the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
