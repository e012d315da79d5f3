"""Reports the threads, pool tasks and children that come to a bad end, since a later hang may be a wait for them.

It costs a call as a thread is made, a child is reaped or a pool answers. ``threading.excepthook`` is left to pytest
and the tests.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
from functools import wraps
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any, Callable

from .channel import Channel
from .hooks import Patches, unseen

__tracebackhide__ = True
MAX_FRAMES, MAX_MESSAGE_CHARACTERS = 40, 300
# At most this many deaths of each kind are reported in one test.
_MAX_REPORTS = 12
# These functions hand the exit code to their caller or have ended the child themselves, so its death is no clue.
_EXPECT_THE_END = {("subprocess", "run"), ("subprocess", "call"), ("multiprocessing.pool", "_terminate_pool")}
_REAPERS = ("multiprocessing.popen_fork", "asyncio.unix_events")
_TRACEBACK_LINE = r'File "(.+)", line (\d+), in (.+)'


class Deaths:
    def __init__(self, channel: Channel, own_test: Callable[[], object]) -> None:
        self._channel, self._own_test = channel, own_test
        self._getpid = os.getpid
        # How many of each kind the present test has had.
        self.counts: dict[str, int] = {}
        self._unseen_pools: dict[tuple[str, str, str], Any] = {
            ("concurrent.futures._base", "Future", "set_exception"): _failed_task,
            ("multiprocessing.pool", "ApplyResult", "_set"): _pools_answer,
            ("multiprocessing.pool", "MapResult", "_set"): _pools_answer,
        }
        self.patches = Patches()

    def install(self) -> None:
        self.patches.add(threading, "_make_invoke_excepthook", self._for_each_thread)
        self.patches.add(subprocess.Popen, "_handle_exitstatus", self._observed("child", _reaped_by_popen))
        # multiprocessing and asyncio call this once they have reaped. A wrapper on waitpid would show in stacks.
        self.patches.add(os, "waitstatus_to_exitcode", self._observed("child", _reaped_by_library))

    def _for_each_thread(self, make_hook: Callable[[], Any]) -> Callable[[], Any]:
        def make() -> Callable[[threading.Thread], None]:
            hook = make_hook()
            self._notice_pools()

            def on_exception(thread: threading.Thread) -> None:
                self._report("thread", _failed_thread, thread, sys.exc_info()[1])
                hook(thread)

            # The thread keeps this function, which so tells which test made it.
            vars(on_exception)["test"] = self._own_test()
            return on_exception

        return make

    def _notice_pools(self) -> None:
        """Start observing pools once the tests have imported them.

        Importing them here would slow every run. A pool makes threads before it takes a task, so checking at each new
        thread is soon enough.
        """
        for module, kind, method in list(self._unseen_pools):
            owner = getattr(sys.modules.get(module), kind, None)
            if owner and (describe := self._unseen_pools.pop((module, kind, method), None)):
                self.patches.add(owner, method, self._observed("task", describe))

    def _observed(self, kind: str, describe: Callable[..., dict[str, Any] | None]) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Any:
            @wraps(original)
            def observed(*arguments: Any, **options: Any) -> Any:
                with unseen:
                    result = original(*arguments, **options)
                self._report(kind, describe, *arguments, *options.values())
                return result

            return observed

        return wrap

    def _report(self, kind: str, describe: Callable[..., dict[str, Any] | None], *arguments: Any) -> None:
        try:
            count = self.counts.get(kind, 0)
            if count < _MAX_REPORTS and self._getpid() == self._channel.pid and (clue := describe(*arguments)):
                self.counts[kind] = count + 1
                self._channel.send("clue", dict(clue, kind=kind))
        except Exception:
            # An exception's __str__, a mock or the interpreter's exit is no reason to disturb the test.
            pass


def is_made_by(test: object, thread: threading.Thread) -> bool:
    """Whether that test made the thread, outside the setup of any shared fixture."""
    return getattr(getattr(thread, "_invoke_excepthook", None), "test", None) is test


def describe_error(error: BaseException) -> dict[str, Any]:
    """Describe an exception by its message and its frames, innermost first."""
    frames: list[Any] = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in walk_tb(error.__traceback__)]
    if not frames:
        # An exception from another process brings its traceback as text.
        remote = re.findall(_TRACEBACK_LINE, getattr(error.__cause__, "tb", ""))
        frames = [(file, int(line), function) for file, line, function in remote]
    text = ": ".join(filter(None, [type(error).__name__, str(error)]))
    return {"error": text[:MAX_MESSAGE_CHARACTERS], "frames": frames[::-1][:MAX_FRAMES]}


def _failed_thread(thread: threading.Thread, error: BaseException) -> dict[str, Any]:
    return dict(describe_error(error), name=thread.name)


def _failed_task(_future: object, error: BaseException) -> dict[str, Any] | None:
    """Only an executor's futures count. Other code, such as a retrying decorator, keeps handled errors in one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    caller = next(name for name in modules if name != __name__)
    return describe_error(error) if caller.startswith("concurrent.futures.") or "loky" in caller else None


def _pools_answer(_result: object, _index: int, answer: tuple[bool, Any]) -> dict[str, Any] | None:
    return None if answer[0] else describe_error(answer[1])


def _reaped_by_popen(child: subprocess.Popen[Any], *_status: Any) -> dict[str, Any] | None:
    if not child.returncode or _is_expected(sys._getframe()):
        return None
    program = os.fsdecode(child.args[0]) if isinstance(child.args, (list, tuple)) else ""
    return {"pid": child.pid, "code": child.returncode, "name": os.path.basename(program.partition(" ")[0])}


def _reaped_by_library(status: int) -> dict[str, Any] | None:
    if not status or _is_expected(sys._getframe()):
        return None
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _REAPERS and (pid := frame.f_locals.get("pid")):
            return {"pid": pid, "code": -os.WTERMSIG(status) or os.WEXITSTATUS(status)}
    return None


def _is_expected(innermost: FrameType) -> bool:
    return any((f.f_globals.get("__name__"), f.f_code.co_name) in _EXPECT_THE_END for f, _ in walk_stack(innermost))
