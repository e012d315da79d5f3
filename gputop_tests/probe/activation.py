"""Joins this pytest process to the monitor that started it."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Generator
from functools import wraps
from typing import TYPE_CHECKING, Any

import pytest

from . import access, launchers, protocol
from .channel import Channel
from .gpu_fallout import GpuFallout
from .hooks import Patches, outermost, unseen
from .recovery.guards import SharedFixtures, Stop, Uncollectable
from .recovery.xdist_recovery import XdistRecovery
from .timeouts import Timeouts
from .tracker import MAX_DETAIL_CHARACTERS, Tracker

if TYPE_CHECKING:
    from .recovery.resume import Resume

__tracebackhide__ = True


def activate(plugins: pytest.PytestPluginManager) -> None:
    folder = os.environ[protocol.FOLDER_VARIABLE]
    controller = os.environ.get(protocol.SESSION_VARIABLE)
    # Tests, and any pytest that they start, get the environment that they would have had without us.
    _hide(folder)
    channel = Channel(folder, int(controller or 0))
    may_kill, session = channel.settings["may_kill"], int(controller or channel.key)
    hello = {"name": os.environ.get("PYTEST_XDIST_WORKER", "main") if controller else "main", "session": session}
    resume = None
    if membership := None if controller else launchers.membership(os.environ):
        from .ranks import RankPlugin

        hello["membership"] = membership
        plugins.register(RankPlugin(channel, membership.rank))
    elif may_kill and not controller:
        from .recovery.supervisor import obstacle

        hello["obstacle"] = obstacle()
        resume = None if hello["obstacle"] else _resume(channel, plugins)

    lineage = protocol.RANKS_SESSION if membership else session
    predecessors = channel.ended_in(lineage)
    os.environ[protocol.WORKER_VARIABLE] = str(channel.key)
    access.allow_tracing(channel.monitor)
    hello.update(resumable=bool(resume), stacks=access.offer_stacks(channel), namespace=protocol.pid_namespace())
    slot = channel.phase_slot()
    hello["has_slot"] = slot is not None
    channel.send("hello", hello)
    tracker = Tracker(channel, slot)
    plugins.register(tracker)
    plugins.register(Timeouts(channel))
    plugins.register(_EarlyFacts(channel))
    if may_kill:
        from .endings import Endings
        from .keepsakes import Keepsakes
        from .recovery.carry_over import CarryOver, Successor

        endings = Endings(channel, tracker, session, is_replaceable=bool(resume or controller))
        tracker.listeners.append(endings.check)
        shared = SharedFixtures(channel, lineage)
        tracker.fixture = lambda: shared.current
        plugins.register(CarryOver(channel, lineage, tracker))
        if predecessors:
            plugins.register(Successor(channel, lineage))
        plugins.register(shared)
        plugins.register(Keepsakes(channel, tracker))
        if not membership:
            plugins.register(endings)
    if resume:
        tracker.on_start.append(resume.ledger.begin)
        tracker.listeners.append(resume.ledger.reports.append)
    if channel.settings["quarantine"]:
        from .quarantine import Quarantine

        plugins.register(Quarantine(channel, *channel.settings["quarantine"]))
    gpu = GpuFallout(channel, tracker, endings.retire if may_kill and (controller or resume) else None)
    plugins.register(gpu)
    if predecessors:
        gpu.take_over()
    # A job's ranks start again only after a test, and only if the run is to go on.
    notes, stop = [] if membership else predecessors, Stop(channel)

    def heed_stop(*_: object) -> None:
        """Looking for the note costs every test, so without --max-hangs it begins at the first sign of trouble."""
        if not plugins.is_registered(stop):
            plugins.register(stop)

    if channel.settings["may_stop"] or notes:
        heed_stop()
    elif may_kill:
        tracker.on_failure.append(heed_stop)
    if resume:
        # It comes after Stop, so that it replays the earlier results before a stop is raised.
        plugins.register(resume)
    own = [note for note in notes if note.get("worker") == hello["name"]]
    if files := {note["test"]: note["report"] for note in own if note["phase"] == "collection" and note["test"]}:
        plugins.register(Uncollectable(files))

    def coordinate() -> None:
        """Pass the probe on to xdist's workers. xdist replaces them itself, so a controller keeps no ledger."""
        tracker.listeners.clear()
        tracker.on_failure[:] = [each for each in tracker.on_failure if each is heed_stop]
        _expose(folder, channel.key)

    if not controller:
        plugins.register(XdistRecovery(channel, coordinate))
        plugins.register(_Restarts(channel, hello))

    def goodbye() -> None:
        channel.send("goodbye")
        _hide(folder)
        # A script may call pytest.main again.
        protocol.inject(os.environ, folder, with_path=False)

    def rest() -> None:
        """Tell the monitor that this xdist worker has finished and waits for the others. Its exit begins later."""
        channel.send("resting")
        # Unlike atexit's functions, this runs before threads are joined. Python 3.8 lacks it.
        getattr(threading, "_register_atexit", atexit.register)(channel.send, "exit")

    plugins.getplugin("pytestconfig").add_cleanup(rest if controller else goodbye)


class _EarlyFacts:
    """What the monitor needs to know even if pytest never gets past its conftest.py."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @outermost
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        if junit := getattr(early_config.known_args_namespace, "xmlpath", None):
            self._channel.send("junit", os.path.abspath(os.path.expanduser(os.path.expandvars(junit))))
        with unseen:
            try:
                return (yield)
            except Exception as error:
                if type(error).__name__ == "ConftestImportFailure":
                    file = os.path.relpath(vars(error)["path"], early_config.rootpath)
                    cause = error.__cause__ or error
                    detail = "".join(traceback.format_exception_only(type(cause), cause))
                    self._channel.send("uncollected", file, detail[-MAX_DETAIL_CHARACTERS:])
                raise


class _Restarts:
    """Passes the probe on when a conftest starts pytest again, as some do to set LD_LIBRARY_PATH."""

    def __init__(self, channel: Channel, hello: dict[str, Any]) -> None:
        self._channel, self._hello, self._getpid = channel, hello, os.getpid
        self._execs, self._children = Patches(), Patches()
        # The other exec functions call these two.
        self._execs.add(os, "execv", self._passing_on(None, None))
        self._execs.add(os, "execve", self._passing_on(None, 2))
        self._children.add(os, "system", self._passing_on(0, None))
        self._children.add(subprocess.Popen, "_execute_child", self._passing_on(1, 7))

    def pytest_collection(self) -> None:
        # From here on, a pytest in a child process is part of a test.
        self._children.remove()

    def pytest_unconfigure(self) -> None:
        self._children.remove()
        self._execs.remove()

    def _passing_on(self, command_at: int | None, environment_at: int | None) -> Callable[[Any], Any]:
        """Wrap a function, given the positions of its arguments. With no command, it replaces this process."""
        channel = self._channel

        def is_restart(arguments: list[Any]) -> bool:
            with contextlib.suppress(Exception):
                if command_at is None:
                    return os.access(arguments[0], os.X_OK)
                command = arguments[command_at]
                words = command.split() if isinstance(command, str) else map(os.fsdecode, command)
                return protocol.SESSION_VARIABLE not in os.environ and any(map(protocol.is_pytest, words))
            return False

        def wrap(original: Any) -> Any:
            @wraps(original)
            def start(*given: Any, **options: Any) -> Any:
                arguments = list(given)
                with unseen:
                    if options or self._getpid() != channel.pid or not is_restart(arguments):
                        return original(*given, **options)
                    if environment_at and (theirs := arguments[environment_at]) is not None:
                        arguments[environment_at] = {os.fsdecode(name): os.fsdecode(theirs[name]) for name in theirs}
                        protocol.inject(arguments[environment_at], channel.folder)
                    protocol.inject(os.environ, channel.folder)
                    try:
                        if command_at is None:
                            channel.send("exec")
                        return original(*arguments)
                    finally:
                        _hide(channel.folder)
                        if command_at is None:
                            channel.send("hello", self._hello)

            return start

        return wrap


def _resume(channel: Channel, plugins: pytest.PytestPluginManager) -> Resume | None:
    """Turn this process into a supervisor. The call returns in each child that the supervisor forks."""
    from .recovery import supervisor
    from .recovery.ledger import Ledger
    from .recovery.resume import Resume, SameRun

    path, began = channel.path(f"ledger-{channel.key}"), time.time()
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        # It holds what passing tests printed, which could fill a small disk.
        in_memory = protocol.keep_in_memory(path)
        notes = supervisor.supervise(channel, path)
        if in_memory is not None:
            os.close(in_memory)
        ledger = Ledger(path)
    except OSError:
        return None
    resume = Resume(ledger, next((note for note in notes[::-1] if note["phase"] != "collection"), None))
    if notes:
        plugins.register(SameRun(began))
    return resume


def _hide(folder: str) -> None:
    os.environ.pop(protocol.FOLDER_VARIABLE, None)
    os.environ.pop(protocol.SESSION_VARIABLE, None)
    for name, (separator, entry) in protocol.list_entries(folder).items():
        entries = os.environ.get(name, "").split(separator)
        if entries == [entry]:
            del os.environ[name]
        elif entry in entries:
            os.environ[name] = separator.join(each for each in entries if each != entry)


def _expose(folder: str, session: int) -> None:
    """Set the variables that activate the probe in xdist's workers.

    They get the controller's sys.path, so PYTHONPATH can stay as the user had it.
    """
    protocol.inject(os.environ, folder, with_path=False)
    os.environ[protocol.SESSION_VARIABLE] = str(session)
