"""What the code around a waiting line goes on to do. It tells a heartbeat from a thread that will end a wait."""

from __future__ import annotations

import ast
import re
from functools import lru_cache
from typing import NamedTuple

from gputop_tests.sources.stacks.outline import Outline, outline_of

_WAKERS = re.compile(
    r"set|set_result|set_exception|put|put_nowait|release|notify.*|signal|task_done|.*_threadsafe"
    r"|kill|killpg|terminate|send_signal|send|sendall|send_bytes|sem_post|pthread_.*_(unlock|signal|broadcast)"
)
_ALARM = re.compile(r"\b(?:signal\.alarm\(|setitimer\([\w.]*ITIMER_REAL, *)(?:(\d+(?:\.\d*)?) *[,)])?")
_AWAITED = re.compile(r"(\w+)\.(wait|wait_for|get|put|result)\(")
_LOGGING = {"print", "debug", "info", "warning", "log", "flush"}
_ASKS_TO_STOP = {"is_set", "is_alive", "done"}
_CHATTER = {*_LOGGING, *_ASKS_TO_STOP, "write"}

_Loop = ast.While | ast.For


class Surroundings(NamedTuple):
    # The function can release another thread.
    wakes: bool
    # The line is in a loop that does more than wait.
    retries: bool
    # Once the wait, or the loop around it, is over, the function does more or lets go of a lock.
    goes_on: bool = False
    # The loop around the line runs until it is told to stop, as a heartbeat's does.
    endless: bool = False
    loop_header: str = ""


@lru_cache(maxsize=32)
def longest_alarm_s(text: str) -> float:
    """No file in /proc shows an alarm. All the text counts, since what sets one has usually returned."""
    return max((float(seconds or "inf") for seconds in _ALARM.findall(text)), default=0.0)


@lru_cache(maxsize=32)
def releases_what_it_awaits(text: str, source: str) -> bool:
    """For ``done.wait()``, whether the file has a ``done.set``, called or passed as a callback."""
    waits = ((name, "get|get_nowait" if call == "put" else _WAKERS.pattern) for name, call in _AWAITED.findall(source))
    return any(re.search(rf"\b{name}\.(?:{releases})\b", text) for name, releases in waits)


@lru_cache(maxsize=32)
def around(text: str, line: int) -> Surroundings:
    outline = outline_of(text)
    node: ast.AST | None = outline.statement_at(line) if outline else None
    if outline is None or node is None:
        # Code that cannot be read might do either.
        return Surroundings(wakes=True, retries=True)
    function: ast.AST | None = None
    loop: _Loop | None = None
    while node := node and next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, loop = node, None
        elif isinstance(node, ast.While) or (isinstance(node, ast.For) and line >= node.body[0].lineno):
            loop = node
    wakes = any(_WAKERS.fullmatch(name) for name in (*_calls(function), *_calls_through(loop, outline)))
    if loop is None:
        return Surroundings(wakes, retries=_in_comprehension(function, line), goes_on=_goes_on(function, line))
    # One call is the wait itself.
    does_more = len(_calls(loop)) > 1 or _in_comprehension(function, line)
    return Surroundings(
        wakes=wakes or _acts_as_it_leaves(loop),
        retries=isinstance(loop, ast.For) or does_more or _counts_turns(loop),
        goes_on=_goes_on(function, line, loop),
        endless=not _can_end(loop),
        loop_header=outline.lines[loop.lineno - 1].strip().removesuffix(":")[:100],
    )


def _calls_through(loop: _Loop | None, outline: Outline) -> set[str]:
    """What the loop calls by way of the file's other functions, which are known by name alone."""
    names: set[str] = set()
    called = set(_calls(loop))
    while called:
        names |= called
        functions = [function for name in called for function in outline.functions_named(name)]
        called = {name for function in functions for name in _calls(function)} - names
    return names


def _can_end(loop: _Loop) -> bool:
    return isinstance(loop, ast.For) or any(map(_is_own_decision, [loop.test, *(each.test for each in _exits(loop))]))


def _acts_as_it_leaves(loop: _Loop) -> bool:
    last_steps = (step for each in _exits(loop) if _is_own_decision(each.test) for step in each.body)
    return any(_calls(step, ignored=_LOGGING) for step in last_steps)


def _exits(loop: _Loop) -> list[ast.If]:
    branches = (node for node in ast.walk(loop) if isinstance(node, ast.If))
    return [branch for branch in branches if isinstance(branch.body[-1], ast.Break | ast.Return)]


def _is_own_decision(test: ast.expr) -> bool:
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(test))
    return compares or bool(_calls(test, ignored={*_ASKS_TO_STOP, "wait"}))


def _goes_on(function: ast.AST | None, line: int, loop: _Loop | None = None) -> bool:
    last_line = (loop and loop.end_lineno) or line
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.stmt) and node.lineno > last_line and _calls(node, ignored=_LOGGING):
            return True
        managers = node.items if isinstance(node, ast.With) and any(_holds(each, line) for each in node.body) else ()
        if any(_may_be_lock(item.context_expr) for item in managers):
            return True
    return False


def _may_be_lock(manager: ast.expr) -> bool:
    return not isinstance(manager, ast.Call) or "lock" in ast.unparse(manager.func).lower()


def _in_comprehension(function: ast.AST | None, line: int) -> bool:
    nodes = ast.walk(function) if function else ()
    return any(isinstance(node, ast.ListComp | ast.GeneratorExp) and _holds(node, line) for node in nodes)


def _counts_turns(loop: _Loop) -> bool:
    return isinstance(loop, ast.While) and any(isinstance(node, ast.AugAssign) for node in ast.walk(loop))


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _calls(scope: ast.AST | None, ignored: set[str] = _CHATTER) -> list[str]:
    """The names called, apart from the ignored ones and whatever makes their arguments."""
    if scope is None:
        return []
    name = getattr(scope.func, "attr", None) or getattr(scope.func, "id", "") if isinstance(scope, ast.Call) else None
    if name in ignored:
        return []
    inner = [call for child in ast.iter_child_nodes(scope) for call in _calls(child, ignored)]
    return inner if name is None else [name, *inner]
