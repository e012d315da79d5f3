"""Whether a process can go on after one of its tests was interrupted."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from .deaths import is_made_by

# Threads have this many hundredths of a second to finish.
_TRIES = 50
# A library's thread that a test happened to start, and that is waiting for work in this function.
_AT_REST = {
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.queues", "_feed"),
    ("tqdm._monitor", "run"),
}


def obstacle(item: object, interrupted: FrameType, line: int | None, sleep: Callable[[float], None]) -> str | None:
    """What could make a later test hang too, if anything could. ``line`` is where the test was interrupted."""
    for _ in range(_TRIES):
        frames = sys._current_frames()
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        stuck = [each.name for each in others if _is_stuck(each, frames.get(each.ident or 0), item)]
        if not (stuck or _needs_a_held_lock(interrupted, line)):
            return None
        sleep(0.01)
    return f"thread '{stuck[0]}' has not finished" if stuck else "the lock that the test waited for is still held"


def _is_stuck(thread: threading.Thread, frame: FrameType | None, item: object) -> bool:
    if frame is None:
        return False
    calls = [(each.f_globals.get("__name__"), each.f_code.co_name) for each, _ in traceback.walk_stack(frame)]
    if ("concurrent.futures.thread", "run") in calls or _needs_a_held_lock(frame, frame.f_lineno):
        return True
    return is_made_by(item, thread) and next((each for each in calls if each[0] != "threading"), None) not in _AT_REST


def _needs_a_held_lock(frame: FrameType, number: int | None) -> bool:
    """Whether the frame's line takes a lock that is held, and that can outlive the frame."""
    code = frame.f_code
    line = linecache.getline(code.co_filename, number or 0)
    if frame.f_globals.get("__name__") == "threading" or not re.search(r"\bwith\b|\.acquire\(", line):
        return False
    names = {**frame.f_globals, **{name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}}
    for root, *attributes in (each.split(".") for each in re.findall(r"[\w.]+", line.replace(".acquire", ""))):
        found = names.get(root)
        for attribute in attributes:
            found = inspect.getattr_static(found, attribute, None)
        if type(found).__module__ == "_thread" and repr(found).startswith("<locked"):
            return True
    return False
