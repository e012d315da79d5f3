"""Joins this pytest process to the monitor that started it."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import sys
import threading
import time

import pytest

from . import access, protocol, supervisor
from .channel import Channel
from .resume import Resume
from .tracker import Tracker
from .tripwire import Tripwire
from .uncollectable import Uncollectable
from .xdist_recovery import XdistRecovery

_XDIST_FLAG = re.compile(r" (-n|--numprocesses)[ =]?([1-9]|auto|logical)")


def activate(plugins: pytest.PytestPluginManager) -> None:
    folder = os.environ[protocol.FOLDER_VARIABLE]
    controller = os.environ.get(protocol.SESSION_VARIABLE)
    # Tests, and any pytest that they start, get the environment that they would have had without us.
    _hide(folder)
    channel = Channel(folder)
    name = os.environ.get("PYTEST_XDIST_WORKER", "main") if controller else "main"
    session = int(controller or os.getpid())
    resume = None if controller else _resume(channel)
    tracker = Tracker(channel, resume.replayed if resume else ())
    if resume:
        plugins.register(resume)
        tracker.listeners.append(resume.reports.append)

    os.environ[protocol.WORKER_VARIABLE] = str(channel.pid)
    access.allow_tracing(channel.settings["monitor"])
    hello = {"name": name, "session": session, "resumable": bool(resume), "stack_signal": access.offer_stacks(channel)}
    channel.send("hello", hello)
    plugins.register(tracker)
    if channel.settings["may_kill"]:
        tracker.listeners.insert(0, Tripwire(channel).check)
    if not controller:
        plugins.register(XdistRecovery(channel, lambda: _expose(folder, session)))
    notes = channel.ended_in(session)
    files = {note["test"]: note["report"] for note in notes if note["phase"] == "collection" and note["test"]}
    if files:
        plugins.register(Uncollectable(files))

    def goodbye() -> None:
        channel.send("goodbye")
        _hide(folder)
        # A script may call pytest.main again.
        os.environ[protocol.FOLDER_VARIABLE] = folder

    def rest() -> None:
        """An xdist worker that has finished waits for the others. Its exit begins later."""
        channel.send("resting")
        # Unlike atexit's functions, this runs before threads are joined. Python 3.8 lacks it.
        getattr(threading, "_register_atexit", atexit.register)(channel.send, "exit")

    plugins.getplugin("pytestconfig").add_cleanup(rest if controller else goodbye)


def _resume(channel: Channel) -> Resume | None:
    """Fork a supervisor, if a kill is possible and xdist is not there to replace a worker."""
    if not channel.settings["may_kill"] or _XDIST_FLAG.search(" ".join(sys.argv)) or not supervisor.can_fork():
        return None
    journal = channel.path(f"journal-{os.getpid()}")
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(journal)
        began = time.monotonic()
        replaced = supervisor.supervise(channel, journal)
        return Resume(journal, channel.ended(replaced) if replaced else None, time.monotonic() - began)
    except OSError:
        return None


def _hide(folder: str) -> None:
    os.environ.pop(protocol.FOLDER_VARIABLE, None)
    os.environ.pop(protocol.SESSION_VARIABLE, None)
    ours = {"PYTHONPATH": (os.pathsep, os.path.join(folder, protocol.SITE)), "PYTEST_PLUGINS": (",", _plugin_name())}
    for name, (separator, entry) in ours.items():
        entries = os.environ.get(name, "").split(separator)
        if entries == [entry]:
            del os.environ[name]
        elif entry in entries:
            os.environ[name] = separator.join(each for each in entries if each != entry)


def _expose(folder: str, session: int) -> None:
    """For xdist's workers. They get the controller's sys.path, so PYTHONPATH can stay as the user had it."""
    os.environ[protocol.FOLDER_VARIABLE] = folder
    os.environ[protocol.SESSION_VARIABLE] = str(session)
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, [os.environ.get("PYTEST_PLUGINS"), _plugin_name()]))


def _plugin_name() -> str:
    return f"{protocol.MODULE}.plugin"
