"""Finds the loop around a line of Python, and whether it provably only sleeps and logs.

This is the only source code on which a verdict depends.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

_MAX_LOOP_LINES = 40
_HEADER = re.compile(r"\s*(?:(while|for|async for)|def|async def|class)\b")
_HARMLESS_CALL = re.compile(
    r"print|str|round|len|int|(time\.)?(sleep|time|monotonic|perf_counter|strftime|ctime)|(datetime\.)+now"
    r"|sys\.(__)?std(out|err)(__)?\.(write|flush)|([\w.]+\.)?_?(?i:log|logger|logging)\.(debug|info|warning|error)"
    r"|logging\.getLogger(\(.*\)\.(debug|info|warning|error))?"
)
_SIMPLE_STATEMENTS = (ast.Expr, ast.Pass, ast.If, ast.Assign, ast.AugAssign)
_OTHER_EFFECTS = (ast.Await, ast.Yield, ast.YieldFrom)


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
