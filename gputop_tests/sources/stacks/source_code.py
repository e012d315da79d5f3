"""What a Python frame's source says: whose code it is, its text, and what the code around it does."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.sources import procfs

MAX_SOURCE_BYTES = 2 * 1024 * 1024
MAX_FRAMES = 200

_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/(?:python|pypy)[\d.]+t?)/(.+)")
_WAKERS = re.compile(
    r"set|set_result|set_exception|put|put_nowait|release|notify.*|signal|task_done|kill|.*_threadsafe"
    r"|send|sendall|send_bytes|sem_post|pthread_.*_(unlock|signal|broadcast)"
)
_ALARM = re.compile(r"\b(?:signal\.alarm\(|setitimer\([\w.]*ITIMER_REAL, *)(?:(\d+(?:\.\d*)?) *[,)])?")
_AWAITED = re.compile(r"(\w+)\.(?:wait|wait_for|get|result)\(")
_CHATTER = {"print", "debug", "info", "warning", "log", "write", "flush", "is_set", "is_alive", "done"}


def python_stack(pid: int, tid: int | None, name: str, raw: Iterable[Frame], running: bool = False) -> ThreadStack:
    """``raw`` frames have full paths; the result's are short, and the user's own carry their source line."""
    cwd = procfs.link(f"/proc/{pid}/cwd") or procfs.link("/proc/self/cwd") or os.environ.get("PWD", ".")
    frames: list[Frame] = []
    # A loop counts only if no installed package lies between it and the wait: else that package is the one retrying.
    retries, loop, past_caller = False, "", False
    may_wake, has_waker, alarm_s = False, False, 0.0
    for frame in list(raw)[:MAX_FRAMES]:
        if frame.native:
            frames.append(frame)
            continue
        library = _LIBRARY.fullmatch(frame.file)
        own = not library and not frame.file.startswith("<") and not frame.file.endswith(("/pytest", "/py.test"))
        path = os.path.join(cwd, frame.file)
        innermost = not any(not each.native for each in frames)
        text = _read(pid, path) if own or innermost else ""
        lines = text.split("\n", frame.line)
        source = lines[frame.line - 1].strip()[:200] if 0 < frame.line <= len(lines) else ""
        shown = library[1] if library else frame.file.removeprefix(f"{cwd}/")
        frames.append(Frame(frame.function, shown, frame.line, own=own, source=source))
        if own:
            wakes, does_more, header = _surroundings(text, frame.line)
            may_wake, alarm_s = may_wake or wakes, max(alarm_s, _longest_alarm_s(text))
            has_waker = has_waker or _releases_what_it_awaits(text, source)
            if not past_caller:
                retries, loop = retries or does_more, loop or header
        past_caller |= "-packages/" in frame.file
    return ThreadStack(
        pid,
        tid,
        name,
        tuple(frames),
        may_wake=may_wake,
        has_waker=has_waker,
        retries=retries,
        loop=loop,
        alarm_s=alarm_s,
        running=running,
    )


def _read(pid: int, path: str) -> str:
    """Through the process's own root, which differs from ours in a container."""
    for candidate in (f"/proc/{pid}/root{path}", path):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(candidate) and os.path.getsize(candidate) <= MAX_SOURCE_BYTES:
                return procfs.read_all(candidate)
    return ""


@lru_cache(maxsize=32)
def _longest_alarm_s(text: str) -> float:
    """No file in /proc shows an alarm. All the text counts, since what sets one has usually returned."""
    return max((float(seconds or "inf") for seconds in _ALARM.findall(text)), default=0.0)


@lru_cache(maxsize=32)
def _releases_what_it_awaits(text: str, source: str) -> bool:
    """For ``done.wait()``, whether the file has a ``done.set``, called or passed as a callback."""
    return any(re.search(rf"\b{name}\.(?:{_WAKERS.pattern})\b", text) for name in _AWAITED.findall(source))


@lru_cache(maxsize=32)
def _surroundings(text: str, line: int) -> tuple[bool, bool, str]:
    """Whether the function around a line can release another thread, whether a loop retries there, and that loop."""
    try:
        node: ast.AST | None = ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        node = None
    if node is None:
        # Code that cannot be read might do either.
        return True, True, ""
    function: ast.AST | None = None
    loop: ast.While | ast.For | None = None
    while node := next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, loop = node, None
        elif isinstance(node, ast.While) or (isinstance(node, ast.For) and line >= node.body[0].lineno):
            loop = node
    wakes = any(_WAKERS.fullmatch(name) for name in _calls(function)) or _goes_on_after(loop, function)
    # One call is the wait itself.
    does_more = len(_calls(loop)) > 1 or _in_comprehension(function, line)
    header = text.split("\n")[loop.lineno - 1].strip().removesuffix(":")[:100] if loop else ""
    return wakes, isinstance(loop, ast.For) or does_more or _counts_turns(loop), header


def _goes_on_after(loop: ast.While | ast.For | None, function: ast.AST | None) -> bool:
    """A heartbeat's loop is all that its function does, and runs until it is told to stop."""
    if loop is None or not (isinstance(loop, ast.For) or isinstance(loop.test, ast.Compare)):
        return False
    return getattr(function, "end_lineno", 0) > (loop.end_lineno or 0)


def _in_comprehension(function: ast.AST | None, line: int) -> bool:
    nodes = ast.walk(function) if function else ()
    return any(isinstance(node, ast.ListComp | ast.GeneratorExp) and _holds(node, line) for node in nodes)


def _counts_turns(loop: ast.AST | None) -> bool:
    return isinstance(loop, ast.While) and any(isinstance(node, ast.AugAssign) for node in ast.walk(loop))


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _calls(scope: ast.AST | None) -> list[str]:
    """The names called, apart from logging and whatever it formats."""
    if scope is None:
        return []
    name = getattr(scope.func, "attr", None) or getattr(scope.func, "id", "") if isinstance(scope, ast.Call) else None
    if name in _CHATTER:
        return []
    inner = [call for child in ast.iter_child_nodes(scope) for call in _calls(child)]
    return inner if name is None else [name, *inner]
