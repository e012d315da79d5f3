"""Lists asyncio's or trio's tasks when the monitor asks, by a signal. A suspended coroutine is on no thread's stack."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pytest

from .channel import Channel
from .deaths import MAX_FRAMES, describe_error
from .marks import Dwindling, mark

MAX_TASKS = 100
_MAX_FAILURES = 12
_CHAINS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def offer_tasks(channel: Channel, config: pytest.Config) -> None:
    getpid, joined = os.getpid, Dwindling()

    def answer(_number: int, _frame: object) -> None:
        if getpid() == channel.pid:
            found: dict[str, Any] = {}
            # An exception here would be raised in the test.
            with contextlib.suppress(Exception):
                found = _survey_trio(joined) or _survey(sys.modules["asyncio"], config, joined)
            channel.send("clue", dict(found, kind="tasks"))

    # Only the main thread may set a handler, and only Linux has signals to spare.
    with contextlib.suppress(ValueError, OSError, AttributeError):
        # The monitor expects this to be the signal for stacks plus one.
        number = signal.SIGRTMIN + 8
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, answer)


def _survey(asyncio: Any, config: pytest.Config, joined: Dwindling) -> dict[str, Any]:
    tasks = _all_tasks(asyncio)
    pending = [task for task in tasks if not task.done() and not task.get_loop().is_closed()]
    # If some tasks must be left out, drop them from the largest group that runs the same code.
    crowds = Counter(map(_code_of, pending))
    pending.sort(key=lambda task: (crowds[_code_of(task)], task.get_name()))
    # Calling exception() would count as retrieving it, and silence asyncio's own report.
    unseen = (task for task in tasks if task.done() and getattr(task, "_log_traceback", False))
    failures = [(task.get_name(), task._exception) for task in unseen if not task.get_loop().is_closed()]
    failures += (("", error) for error in _logged_errors(config))
    described = [_describe(task) for task in pending[:MAX_TASKS]]
    left = joined.sign(sum(map(_is_joined, pending)))
    return {
        "count": len(pending),
        "pending": described,
        "mark": mark(described, (_chain(task.get_coro()) for task in pending), left),
        "failed": [dict(describe_error(error), name=name) for name, error in failures[:_MAX_FAILURES]],
    }


def _survey_trio(joined: Dwindling) -> dict[str, Any] | None:
    """None unless this thread runs trio. Its tasks form a tree, and one that fails takes its parent with it."""
    try:
        root = sys.modules["trio"].lowlevel.current_root_task()
    except (KeyError, RuntimeError):
        return None

    def children(task: Any) -> list[Any]:
        return sorted((each for nursery in task.child_nurseries for each in nursery.child_tasks), key=lambda t: t.name)

    def describe(task: Any) -> dict[str, Any]:
        frames = _frames(task.coro)
        joins = any(function == "_nested_child_finished" for _, _, function in frames)
        awaits = [each.name for each in children(task)[:MAX_TASKS]] if joins else []
        return {"name": task.name, "frames": frames, "awaits": awaits, "loop_runs": True, "is_main": task in mains}

    # The root's other children are trio's own, and have names like "<TrioToken.run_sync_soon task>".
    mains = [each for each in children(root) if not each.name.startswith("<")]
    tasks = list(mains)
    for task in tasks:
        tasks += children(task)
    described = [describe(task) for task in tasks[:MAX_TASKS]]
    left = joined.sign(sum(len(children(task)) for task, each in zip(tasks, described) if each["awaits"]))
    marked = mark(described, (_chain(task.coro) for task in tasks), left)
    return {"count": len(tasks), "pending": described, "failed": [], "mark": marked}


def _is_joined(task: Any) -> bool:
    """Whether gather, wait or a TaskGroup has asked to hear of the task's end."""
    return any(str(getattr(each, "__module__", "")).startswith("asyncio.") for each in _callbacks(task))


def _callbacks(task: Any) -> list[object]:
    return [callback for callback, _ in getattr(task, "_callbacks", None) or ()]


def _code_of(task: Any) -> object:
    return getattr(task.get_coro(), "cr_code", None)


def _all_tasks(asyncio: Any) -> set[Any]:
    """Find as many tasks as possible.

    all_tasks() leaves out finished tasks and those of other loops, and Python 3.14 keeps no set of them.
    """
    registry = getattr(asyncio.tasks, "_scheduled_tasks", getattr(asyncio.tasks, "_all_tasks", None))
    tasks = {reference() for reference in list(getattr(registry, "data", ()))} - {None}
    with contextlib.suppress(RuntimeError):
        tasks |= asyncio.all_tasks()
    links = (link for task in islice(tasks, MAX_TASKS) for link, _ in _chain(task.get_coro()))
    held = (each for link in links for each in gc.get_referents(link))
    return tasks | {each for each in held if issubclass(type(each), asyncio.Task)}


def _logged_errors(config: pytest.Config) -> list[BaseException]:
    """The exceptions that asyncio has logged in this test: those of callbacks, and of tasks that nobody has kept."""
    handler = getattr(config.pluginmanager.getplugin("logging-plugin"), "caplog_handler", None)
    records = (each for each in getattr(handler, "records", ()) if each.name == "asyncio" and each.exc_info)
    return [each.exc_info[1] for each in records if each.exc_info[1]]


def _describe(task: Any) -> dict[str, Any]:
    waiter = getattr(task, "_fut_waiter", None)
    return {
        "name": task.get_name(),
        "frames": _frames(task.get_coro()),
        "awaits": [
            each.get_name()
            for each in getattr(waiter, "_children", [waiter])[:MAX_TASKS]
            if hasattr(each, "get_name") and not each.done()
        ],
        "loop_runs": task.get_loop().is_running(),
        "is_main": any(getattr(each, "__name__", "") == "_run_until_complete_cb" for each in _callbacks(task)),
    }


def _frames(coroutine: Any) -> list[tuple[str, int, str]]:
    frames = [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for _, frame in _chain(coroutine)]
    return frames[::-1][:MAX_FRAMES]


def _chain(link: Any) -> Iterator[tuple[Any, Any]]:
    """Each coroutine with its frame, outermost first."""
    while link is not None:
        if type(link).__name__ in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            link = gc.get_referents(link)[0]
        names = next((each for each in _CHAINS if getattr(link, each[0], None)), None)
        if names is None:
            return
        yield link, getattr(link, names[0])
        link = getattr(link, names[1])
