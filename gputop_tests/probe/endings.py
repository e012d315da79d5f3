"""The probe's part in ending a test: it takes an interrupt, holds still for a kill, and retires an unfit process."""

from __future__ import annotations

import atexit
import contextlib
import copy
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Generator
from types import FrameType
from typing import Any, NoReturn

import pytest

from . import protocol
from .channel import Channel
from .deaths import is_made_by
from .fitness import Fitness
from .hooks import first, outermost, unseen
from .tracker import Tracker

__tracebackhide__ = True
_MONITOR_S, _POLL_S = 15.0, 0.01
_FROM_CALL = sys.modules["_pytest.runner"].CallInfo.from_call.__code__


class Endings:
    """``is_replaceable`` says that another process goes on if this one leaves."""

    def __init__(self, channel: Channel, tracker: Tracker, session: int, is_replaceable: bool) -> None:
        self._channel, self._tracker, self._session, self._is_replaceable = channel, tracker, session, is_replaceable
        self._killing = os.fsencode(channel.path(f"{protocol.ENDED}{channel.key}"))
        # Keep our own references, since tests patch modules.
        self._exists, self._sleep, self._getpid = os.access, time.sleep, os.getpid
        self._write, self._settled = channel.file.append, channel.line("settled")
        self._failing: _Failing | None = None
        self._is_unfit = False

    def check(self, report: pytest.TestReport) -> None:
        """Report nothing while the monitor is killing this process, as after a SIGTERM handler has ended the wait.

        The monitor writes its note and then reads the channel, and we do the reverse, so one of us sees the other.
        """
        if report.when == "teardown":
            self._write(self._settled)
        elif report.when == "setup" and report.outcome == "passed":
            # Nothing counts this one.
            return
        if self._exists(self._killing, os.F_OK) and not self._wait(self._is_spared):
            os.kill(self._channel.pid, signal.SIGKILL)

    def _is_spared(self) -> bool:
        return not self._exists(self._killing, os.F_OK)

    def pytest_collection_finish(self) -> None:
        # By now the suite has taken its signals. Only the main thread may set a handler.
        for number in protocol.INTERRUPT_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                with contextlib.suppress(ValueError, OSError):
                    signal.signal(number, self._interrupt)
                    self._channel.send("interruptible", number)
                return

    def retire(self, why: str, fixture: str | None = None) -> None:
        """Make way for a new process before the next test, and do not wait for threads at exit."""
        item = self._tracker.item
        if self._is_unfit or not (self._is_replaceable and item):
            return
        self._is_unfit = True
        note = {"session": self._session, "test": None, "phase": "retired", "fixture": fixture, "stuck": item.nodeid}
        self._tracker.on_start.append(lambda _next: self._leave(item.session, why, dict(note, time=time.time())))
        # The interpreter calls this to join threads.
        threading._shutdown = lambda: _exit(int(item.session.exitstatus))  # type: ignore[attr-defined]

    def _interrupt(self, _number: int, frame: FrameType | None) -> None:
        """Raise in the test, if it is still in the phase that the monitor means."""
        channel, item = self._channel, self._tracker.item
        note = channel.note(f"{protocol.INTERRUPT}{channel.key}") if self._getpid() == channel.pid else None
        phase = _running_phase(frame)
        if not (note and item and frame and phase) or (item.nodeid, phase.f_locals["when"]) != tuple(note["aim"]):
            return
        if self._failing is None:
            self._failing = _Failing(channel, self._tracker, item, frame)
            item.config.pluginmanager.register(self._failing)
            self._tracker.after_end = self._tidy
            self._failing.muffle_sigchld()
            _stop_refilling_pools(item)
        self._failing.begin(phase, note["report"])
        pytest.fail(note["report"].partition("\n")[0], pytrace=False)

    def _tidy(self) -> None:
        """Wait for the monitor to end what the test has left, and decide whether this process can go on."""
        failing, self._failing, self._tracker.after_end = self._failing, None, None
        assert failing
        failing.item.config.pluginmanager.unregister(failing)
        if self._tracker.outcome == "unknown":
            # The run is being cancelled.
            return
        name = f"{protocol.INTERRUPT}{self._channel.key}"
        self._wait(lambda: "retire" in (self._channel.note(name) or ()))
        failing.restore_sigchld()
        if stop := self._channel.note(protocol.STOP):
            failing.item.session.shouldfail = stop["reason"]
        release = self._channel.note(name) or {}
        why = release.get("retire")
        if failing.fixture:
            # pytest would give the same error to every test that shares it.
            why = "a shared fixture was stuck"
        if why := why or failing.obstacle(release.get("ended", ()), self._sleep):
            self.retire(why, failing.fixture)

    def _leave(self, session: Any, why: str, note: dict[str, Any]) -> None:
        path = self._channel.path(f"{protocol.RETIRED}{self._channel.key}")
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump(note, file)
        # On a full disk the file is empty, which is enough.
        if not self._exists(path, os.F_OK):
            return
        self._channel.send("retiring", why)
        plugins = session.config.pluginmanager
        # Other plugins would report on the whole run. A conftest's hooks undo what its first ones will do again.
        others = plugins.get_plugins() - plugins._conftest_plugins
        steps = [
            lambda: session._setupstate.teardown_exact(None),
            lambda: plugins.subset_hook_caller("pytest_sessionfinish", others)(session=session, exitstatus=1),
            lambda: plugins.subset_hook_caller("pytest_unconfigure", others)(config=session.config),
            *(each.pytest_gputop_retire for each in others if hasattr(type(each), "pytest_gputop_retire")),
        ]
        for step in steps:
            try:
                step()
            except BaseException:
                traceback.print_exc()
        _exit(0)

    def _wait(self, condition: Callable[[], object]) -> bool:
        for _ in range(int(_MONITOR_S / _POLL_S)):
            if condition():
                return True
            self._sleep(_POLL_S)
        return False


class _Failing:
    """Makes an interrupted test fail, whatever it did with the exception. It is registered only for that test."""

    def __init__(self, channel: Channel, tracker: Tracker, item: pytest.Item, frame: FrameType) -> None:
        self._channel, self._tracker, self.item = channel, tracker, item
        self.fixture = tracker.fixture()
        self._fitness: Fitness | None = None
        # The test's patches are still in place. If they make this fail, the process retires.
        with contextlib.suppress(Exception):
            self._fitness = Fitness(item, frame)
        self._phase: FrameType | None = None
        self._text = ""
        self._on_sigchld = signal.getsignal(signal.SIGCHLD)

    def obstacle(self, ended: Collection[int], sleep: Callable[[float], None]) -> str | None:
        with contextlib.suppress(Exception):
            if self._fitness:
                return self._fitness.obstacle(ended, sleep)
        return "it could not be checked"

    def _let_go(self) -> None:
        """A destructor can block too, so this is done while the test is still watched."""
        with contextlib.suppress(Exception):
            if self._fitness:
                self._fitness.let_go()

    def muffle_sigchld(self) -> None:
        """The test's children are about to be ended. torch's handler would raise at that, even inside pytest itself."""
        if callable(self._on_sigchld):
            signal.signal(signal.SIGCHLD, self._handle_quietly)

    def restore_sigchld(self) -> None:
        if signal.getsignal(signal.SIGCHLD) == self._handle_quietly:
            signal.signal(signal.SIGCHLD, self._on_sigchld)

    def _handle_quietly(self, number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(Exception):
            self._on_sigchld(number, frame)  # type: ignore[misc, operator]

    def begin(self, phase: FrameType, text: str) -> None:
        self._phase, self._text = phase, text
        self._channel.send("interrupted")
        if phase.f_locals["when"] == "teardown":
            # pytest goes on to the other finalizers, which may take their time.
            self._channel.send("unwound")

    @first
    def pytest_runtest_setup(self) -> NoReturn:
        """A plugin is trying the test again."""
        pytest.fail(self._text, pytrace=False)

    pytest_runtest_call = pytest_runtest_setup

    @outermost
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        try:
            with unseen:
                return (yield)
        finally:
            self._let_go()

    @outermost
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        # A subtest makes its report while the test goes on.
        is_ours = self._phase is not None and _running_phase(sys._getframe()) is not self._phase
        if is_ours:
            self._phase = None
            if call.when == "teardown":
                # If this was the first interrupt, the hook above came too late for the teardown.
                self._let_go()
            else:
                self._channel.send("unwound")
            try:
                pytest.fail(self._text, pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
            # unittest's results would replace ours.
            item.__dict__.pop("_excinfo", None)
        options = item.config.option
        runxfail, options.runxfail = getattr(options, "runxfail", False), True
        try:
            with unseen:
                result = yield
        finally:
            options.runxfail = runxfail
        # This keeps pytest-rerunfailures from trying again.
        getattr(item, "_terminal_errors", {})["gputop"] = True
        if is_ours:
            report: Any = result if isinstance(result, pytest.TestReport) else result.get_result()
            report.outcome, report.longrepr, report.gputop_ended = "failed", self._text, True
            vars(report).pop("wasxfail", None)
        return result

    @first
    def pytest_runtest_logreport(self, report: Any) -> None:
        """Make it a failure of the test in any phase, as a kill is."""
        if not hasattr(report, "gputop_ended"):
            return
        if report.when == "setup":
            report.when = "call"
        elif report.when == "teardown" and self._tracker.outcome == "passed":
            failure = copy.copy(report)
            failure.when, failure.gputop_withdraws = "call", True
            self.item.ihook.pytest_runtest_logreport(report=failure)
            report.outcome, report.longrepr = "passed", None


def _running_phase(frame: FrameType | None) -> FrameType | None:
    """The frame in which pytest catches what a test's setup, call or teardown raises."""
    frames = [each for each, _ in traceback.walk_stack(frame) if each.f_code is _FROM_CALL]
    return frames[-1] if frames else None


def _stop_refilling_pools(item: pytest.Item) -> None:
    """Keep the pools that this test made from replacing the workers that the monitor is about to end.

    A new worker would outlive the test, and hold open every pipe that it inherits, a shared fixture's included.
    """
    with contextlib.suppress(AttributeError, KeyError):
        pool = sys.modules["multiprocessing.pool"].Pool
        maintain = pool._maintain_pool

        def maintain_others(context: object, process: object, size: int, *rest: object) -> None:
            # Each pool calls this from a thread that was made along with it.
            maintain(context, process, 0 if is_made_by(item, threading.current_thread()) else size, *rest)

        pool._maintain_pool = staticmethod(maintain_others)


def _exit(code: int) -> NoReturn:
    """Exit as Python does, but without joining threads."""
    with contextlib.suppress(Exception):
        # A pool's own shutdown would wait for ever for a lock that one of its ended workers held.
        atexit.unregister(sys.modules["multiprocessing.util"]._exit_function)
        for thread in (each for each in threading.enumerate() if vars(each).get("_state") == "RUN"):
            # This keeps a pool from replacing its workers.
            vars(thread)["_state"] = "TERMINATE"
        for child in sys.modules["multiprocessing"].active_children():
            child.kill()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(code)
