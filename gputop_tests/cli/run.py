"""``gputop-tests run``: everything up to the command's start, which should come as early as it can."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
from collections.abc import Iterator

from gputop_tests.cli import exit_codes
from gputop_tests.cli.options import WATCHING, Parser, check_watching
from gputop_tests.cli.signals import CANCELLING, PASSED_ON, on_signals
from gputop_tests.cli.streams import say, wants_tui
from gputop_tests.engine.injection import ProbeFolder
from gputop_tests.engine.launch import Launched, LaunchError, initial_environment
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.probe import protocol


def main(arguments: list[str]) -> int:
    parser = Parser(
        "run",
        "Start a command and watch it. T is seconds, or has units: 90s, 5m, 1h30m.\n"
        "An option can also come from GPUTOP_<NAME> or [tool.gputop-tests] in pyproject.toml.\n"
        "It exits with the command's code, but never with 0 after it ended a test; with 124 past\n"
        "--deadline, 125 for its own failure, and 126 or 127 if the command cannot be run.",
        "gputop-tests run -- pytest -n4\n"
        "gputop-tests run --headless --on-hang kill --test-timeout 20m --deadline 5h30m -- make test",
        (*WATCHING, "preflight", "require-gpus"),
    )
    parser.usage = "%(prog)s [OPTIONS] -- CMD..."
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="the command and its arguments")
    flags = parser.parse_args(arguments)
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command or not command[0]:
        raise UserError("There is no command to run. Give it after --, as in: gputop-tests run -- pytest -n4")
    return run(command, parser.settings(flags))


def run(command: list[str], settings: Settings) -> int:
    check_watching(settings)
    if settings.preflight or settings.require_gpus is not None:
        from gputop_tests.doctor import preflight

        if not preflight(settings):
            raise UserError("A check failed, so the command was not started.")
    _open_standard_streams()
    with_tui = wants_tui(settings)
    settings = settings._replace(headless=not with_tui)
    environment = initial_environment() | {protocol.MONITOR_VARIABLE: str(os.getpid())}
    budgets = (settings.on_hang == "kill", settings.test_timeout, settings.slow_factor)
    probe, problem = None, ""
    try:
        probe = ProbeFolder(may_kill=not settings.readonly and (with_tui or any(budgets)))
        probe.inject(environment, command)
    except OSError as error:
        problem = f"Cannot set up the pytest probe in the temporary folder: {error}. Watching from outside instead."

    early: list[int] = []
    on_signals(early.append, CANCELLING + PASSED_ON)
    try:
        target = Launched(command, environment, with_tui, probe.path if probe else None)
    except LaunchError as error:
        say(str(error))
        return exit_codes.NOT_FOUND if error.not_found else exit_codes.CANNOT_RUN

    try:
        # The engine loads while the command starts.
        with _never_garbage():
            from gputop_tests.cli.launched import watch

        return watch(target, settings, probe, with_tui, early, problem)
    except Exception as error:
        return _see_out_unwatched(target, error)
    finally:
        target.close()
        if probe and target.exit_code is not None:
            probe.remove()


@contextlib.contextmanager
def _never_garbage() -> Iterator[None]:
    """For modules. Searching them for cycles would take a tenth of their import, and most of the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _see_out_unwatched(target: Launched, error: Exception) -> int:
    say(f"the monitor failed ({error!r}). The command runs on.")
    on_signals(target.signal, CANCELLING + PASSED_ON)
    if target.relays[0].destination is None:
        target.relays[0].destination = 1
    target.wait()
    target.drain()
    return exit_codes.MONITOR_FAILED


def _open_standard_streams() -> None:
    """If one were closed, the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
