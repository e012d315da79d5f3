"""Whether a process can go on after one of its tests was interrupted."""

from __future__ import annotations

import contextlib
import dis
import gc
import inspect
import linecache
import os
import re
import select
import stat
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

from .deaths import is_made_by
from .marks import INSTALLED

# Threads have this many hundredths of a second to finish.
_TRIES = 50
# A library's thread that a test happened to start, and that is waiting for work in this function.
_AT_REST = {
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.queues", "_feed"),
    ("tqdm._monitor", "run"),
}
# A thread that is inside one of these is in the middle of a task, and takes no other until that ends.
_TASKS = {("concurrent.futures.thread", "run"), ("asyncio.events", "_run")}
_ASYNCIO_LOOP, _TRIO_LOOP = ("asyncio.base_events", "run_forever"), ("trio._core._run", "run")
_FUTURES_RESULT = "concurrent.futures._base", "result"
_POPEN = subprocess.Popen
# The names and lines of the functions in which a thread waits for something to do.
_WAITS_FOR_WORK = r"\b_?(sleep|get\b|select|poll|accept|recv|read(?!y)|waitpid|run_until|run_forever|for .* in )"
# What a test calls to put something back that belongs to the whole process.
_RESTORES = (
    r"\b(release|chdir|destroy\w*|torch\.[\w.]*set_\w+|signal\.(alarm|signal)|patch\w*\.stop\w*|undo)(?=\()"
    r"|(?<=del os\.)environ|\benviron(?=\.pop|\[.*\] = )"
)


class Fitness:
    """Made as the interrupt is taken, in that frame, and so before the monitor ends any of the test's processes."""

    def __init__(self, item: object, interrupted: FrameType) -> None:
        self._item, self._stack = item, list(traceback.walk_stack(interrupted))
        self._locks = _locks_on(*self._stack[0])
        self._loops, self._futures = (
            [each.f_locals["self"] for each, _ in self._stack if _name(each) == method]
            for method in (_ASYNCIO_LOOP, _FUTURES_RESULT)
        )
        self._cut_before = _cut_connections()

    def let_go(self) -> None:
        """Free the test's variables. Its traceback would keep their GPU memory, ports and locks from the next test."""
        report_unraisable, sys.unraisablehook = sys.unraisablehook, lambda _: None
        try:
            # What was never closed is part of this test's failure, and must not fail another.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for frame, _ in self._stack:
                    with contextlib.suppress(RuntimeError):
                        frame.clear()
                        # Before Python 3.13 this is a copy, which reading it brings up to date.
                        frame.f_locals  # noqa: B018
                gc.collect()
        finally:
            sys.unraisablehook = report_unraisable

    def obstacle(self, ended: Collection[int], sleep: Callable[[float], None]) -> str | None:
        """What could make a later test fail or hang, if anything could. ``ended`` are the pids that were ended."""
        if skipped := next(filter(None, (_skipped_clean_up(*each) for each in self._stack)), None):
            return f"the test did not reach its own clean-up ({skipped})"
        if self._has_left_tasks():
            return "the test's tasks have not finished"
        if ended and self._still_uses(ended):
            return "a process that was ended with the test is still in use"
        stuck, fit = threading.enumerate(), {threading.current_thread()}
        places = {ident: (frame, frame.f_lasti) for ident, frame in sys._current_frames().items()}
        for _ in range(_TRIES):
            frames = sys._current_frames()
            fit |= {each for each in stuck if not _is_stuck(each, frames.get(each.ident or 0), places, self._item)}
            # A thread that has ended may have started its successor, as a repeating Timer does.
            stuck = [each for each in threading.enumerate() if each not in fit]
            if not (stuck or _is_any_held(self._locks)):
                return None
            sleep(0.01)
        return f"thread '{stuck[0].name}' has not finished" if stuck else "the test's lock is still held"

    def _has_left_tasks(self) -> bool:
        """An interrupt cancels no task, unless the loop's owner does that as it closes the loop, which trio cannot."""
        # A future that stands for a task on another thread's loop has a callback, to pass a cancellation on.
        is_pending = any(not each.done() and vars(each).get("_done_callbacks") for each in self._futures)
        is_in_trio = any(_name(each) == _TRIO_LOOP for each, _ in self._stack)
        return is_pending or is_in_trio or not all(each.is_closed() for each in self._loops)

    def _still_uses(self, ended: Collection[int]) -> bool:
        """Pools and cached servers start their processes at the first use, which may have been in this test."""
        # Both libraries keep a list of children, until they next look at it.
        vars(subprocess)["_cleanup"]()
        if "multiprocessing" in sys.modules:
            sys.modules["multiprocessing"].active_children()
        children = (each for each in gc.get_objects() if issubclass(type(each), _POPEN))
        return bool(_cut_connections() - self._cut_before) or any(vars(each).get("pid") in ended for each in children)


def _cut_connections() -> set[int]:
    """The inodes of this process's pipes and sockets whose other end has gone."""
    waiter, inodes = select.poll(), {}
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            # Polling a GPU's device file could take an event that its runtime waits for.
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                inodes[fd] = status.st_ino
                waiter.register(fd, getattr(select, "POLLRDHUP", 0))
    return {inodes[fd] for fd, _ in waiter.poll(0)}


def _skipped_clean_up(frame: FrameType, number: int) -> str | None:
    """The first thing that the rest of the user's function would have restored, unless a ``finally`` does."""
    code = frame.f_code
    if re.search(INSTALLED, code.co_filename):
        return None
    last = max((line or 0 for _, line in dis.findlinestarts(code)), default=0)
    rest = "".join(linecache.getlines(code.co_filename)[number:last]).partition("finally:")[0]
    found = re.search(_RESTORES, rest)
    return found[0] if found else None


def _is_stuck(thread: threading.Thread, frame: FrameType | None, places: Mapping[Any, object], item: object) -> bool:
    """The test's own threads must end. One that tests share must move, or be waiting for work."""
    if frame is None:
        # It has ended, or is yet to begin.
        return thread.ident is None
    frames = [each for each, _ in traceback.walk_stack(frame)]
    if not _TASKS.isdisjoint(map(_name, frames)) or _is_any_held(_locks_on(frame, frame.f_lineno)):
        return True
    callers = [each for each in frames if _name(each)[0] != "threading"]
    if is_made_by(item, thread):
        return not callers or _name(callers[0]) not in _AT_REST
    if not callers or places.get(thread.ident) != (frame, frame.f_lasti):
        return False
    caller = callers[0]
    if caller is not frame and (len(callers) == 1 or frame.f_locals.get("timeout") not in (None, -1)):
        return False
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno or 0)
    return not re.search(_WAITS_FOR_WORK, f"{caller.f_code.co_name} {line}")


def _name(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _locks_on(frame: FrameType, number: int | None) -> list[object]:
    """The locks that the frame's line takes, and that can outlive the frame."""
    code = frame.f_code
    line = linecache.getline(code.co_filename, number or 0)
    if frame.f_globals.get("__name__") == "threading" or not re.search(r"\bwith\b|\.acquire\(", line):
        return []
    names = {**frame.f_globals, **{name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}}
    named = []
    for root, *attributes in (each.split(".") for each in re.findall(r"[\w.]+", line.replace(".acquire", ""))):
        found = names.get(root)
        for attribute in attributes:
            found = inspect.getattr_static(found, attribute, None)
        named.append(found)
    return [each for each in named if type(each).__module__ == "_thread"]


def _is_any_held(locks: list[object]) -> bool:
    return any(repr(each).startswith("<locked") for each in locks)
