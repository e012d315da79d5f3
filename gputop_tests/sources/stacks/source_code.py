"""What a Python frame's source says: whose code it is, its text, and what its loops do."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import re
import tokenize
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from gputop_tests.model.stacks import Frame, ThreadStack, is_own_code, is_plumbing, shortened
from gputop_tests.sources.proc import procfs

MAX_SOURCE_BYTES = 2 * 1024 * 1024
MAX_FRAMES = 200

_MAX_LOOP_LINES = 40
_HEADER = re.compile(r"\s*(?:(while|for|async for)|def|async def|class)\b")
_HARMLESS_CALL = re.compile(
    r"print|str|round|len|int|(time\.)?(sleep|time|monotonic|perf_counter|strftime|ctime)|(datetime\.)+now"
    r"|sys\.(__)?std(out|err)(__)?\.(write|flush)|([\w.]+\.)?_?(?i:log|logger|logging)\.(debug|info|warning|error)"
    r"|logging\.getLogger(\(.*\)\.(debug|info|warning|error))?"
)
_SIMPLE_STATEMENTS = (ast.Expr, ast.Pass, ast.If, ast.Assign, ast.AugAssign)
_OTHER_EFFECTS = (ast.Await, ast.Yield, ast.YieldFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Calls whose sequences have no end: those of itertools, tenacity, stamina and backoff.
_ENDLESS = re.compile(r"(enumerate\()?([\w.]+\.)?(count|cycle|repeat|\w*Retrying|retry_context|expo|fibo)\(")

# Parsing would print warnings about the tests' source, as for a bad escape.
warnings.filterwarnings("ignore", module="<unknown>")


class LoopNames(NamedTuple):
    """The variables that the loops around a line name in their headers."""

    # Those of a `for` over a sequence that may be finite, and those that a `while` tests.
    items: frozenset[str] = frozenset()
    tested: frozenset[str] = frozenset()


def python_stack(pid: int, tid: int | None, name: str, raw: Iterable[Frame], running: bool = False) -> ThreadStack:
    """Build a stack from ``raw`` frames: shorten their full paths, mark the user's own, and add source lines."""
    cwd = _cwd(pid)
    frames: list[Frame] = []
    loop: tuple[str, bool] | None = None
    for frame in list(raw)[:MAX_FRAMES]:
        if frame.native:
            frames.append(frame)
            continue
        own, shown = is_own_code(frame.file), shortened(frame.file).removeprefix(f"{cwd}/")
        innermost = all(each.native for each in frames)
        is_caller = loop is None and not is_plumbing(shown)
        lines = _read(pid, os.path.join(cwd, frame.file)).split("\n") if own or innermost or is_caller else []
        source = lines[frame.line - 1].strip()[:200] if (own or innermost) and 0 < frame.line <= len(lines) else ""
        frames.append(Frame(frame.function, shown, frame.line, own=own, source=source))
        if is_caller:
            loop = loop_around(lines, frame.line)
    header, only_beats = loop or ("", False)
    return ThreadStack(pid, tid, name, _shared(tuple(frames)), loop=header, only_beats=only_beats, running=running)


@lru_cache(maxsize=64)
def _shared(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Workers have the same stacks. As one object, they take less memory, and no time to compare."""
    return frames


def loop_names(pid: int, file: str, function: str, line: int) -> LoopNames:
    lines = _read(pid, os.path.join(_cwd(pid), file)).split("\n")
    if not (is_own_code(file) or loop_around(lines, line)[0]):
        return LoopNames()
    source, skipped = _definition(lines, function, line)
    around = [names for span, names in _loops(source) if line - skipped in span]
    return LoopNames(*(frozenset().union(*each) for each in zip(*around, strict=True)))


def _definition(lines: list[str], function: str, line: int) -> tuple[str, int]:
    """The source of the function that is at this line, and by how much its line numbers fall short of the file's.

    Parsing a file of 10,000 lines takes 50 MB, so that is done only for code outside a named function.
    """
    header = re.compile(rf"\s*(async )?def {re.escape(function.rpartition('.')[2])}\b")
    start = next((index for index in range(min(line, len(lines)) - 1, -1, -1) if header.match(lines[index])), None)
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        block = [] if start is None else inspect.getblock([f"{each}\n" for each in lines[start:]])
        if start is not None and line <= start + len(block):
            return "".join(["if True:\n" if _indent(block[0]) else "\n", *block]), start - 1
    return "\n".join(lines), 0


@lru_cache(maxsize=64)
def _loops(source: str) -> list[tuple[range, LoopNames]]:
    def names(*nodes: ast.AST) -> frozenset[str]:
        return frozenset(each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))

    found = []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source.removeprefix("\ufeff"))):
            if isinstance(node, ast.While):
                header = LoopNames(tested=names(node.test))
            elif isinstance(node, (ast.For, ast.AsyncFor, *_COMPREHENSIONS)):
                fors = getattr(node, "generators", [node])
                header = LoopNames(names(*(each.target for each in fors if not _ENDLESS.match(ast.unparse(each.iter)))))
            else:
                continue
            found.append((range(node.lineno, (node.end_lineno or 0) + 1), header))
    return found


def _cwd(pid: int) -> str:
    return procfs.link(f"/proc/{pid}/cwd") or procfs.link("/proc/self/cwd") or os.environ.get("PWD", ".")


def _read(pid: int, path: str) -> str:
    """Read a source file through the process's own root, which differs from ours in a container, or else ours."""
    for candidate in (f"/proc/{pid}/root{path}", path):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(candidate) and os.path.getsize(candidate) <= MAX_SOURCE_BYTES:
                return procfs.read_all(candidate)
    return ""


def loop_around(lines: Sequence[str], number: int) -> tuple[str, bool]:
    """The enclosing loop's first line, or "", and whether it only sleeps and logs. Only the loop itself is parsed."""
    depth = None
    for index in range(min(number, len(lines)) - 1, -1, -1):
        if _is_blank(lines[index]) or (depth is not None and _indent(lines[index]) >= depth):
            continue
        depth = _indent(lines[index])
        if header := _HEADER.match(lines[index]):
            if not header[1]:
                break
            after = lines[index + 1 : index + 2 + _MAX_LOOP_LINES]
            body = list(takewhile(lambda line: _is_blank(line) or _indent(line) > depth, after))  # noqa: B023
            is_whole = len(body) <= _MAX_LOOP_LINES
            beats = is_whole and _only_beats("\n".join([lines[index].lstrip(), *body]))
            return lines[index].strip().removesuffix(":")[:100], beats
    return "", False


@lru_cache(maxsize=64)
def _only_beats(source: str) -> bool:
    try:
        loop = ast.parse(source).body[0]
    except (SyntaxError, ValueError, RecursionError):
        return False
    return (
        isinstance(loop, ast.While)
        and _runs_until_told(loop.test)
        and any(_is_nap(node) for node in ast.walk(loop))
        and all(_is_harmless(node) for statement in loop.body for node in ast.walk(statement))
    )


def _runs_until_told(test: ast.expr) -> bool:
    match test:
        case ast.Constant():
            return True
        case ast.UnaryOp(ast.Not(), ast.Call(ast.Attribute(ast.Name() | ast.Attribute(), "wait" | "is_set"))):
            return sum(isinstance(node, ast.Call) for node in ast.walk(test)) == 1
    return False


def _is_nap(node: ast.AST) -> bool:
    """Without one, the loop computes: an operator on two tensors needs no call."""
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("sleep", ".wait"))


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_HARMLESS_CALL.fullmatch(ast.unparse(node.func)))
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return isinstance(node, _SIMPLE_STATEMENTS) if isinstance(node, ast.stmt) else not isinstance(node, _OTHER_EFFECTS)


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
