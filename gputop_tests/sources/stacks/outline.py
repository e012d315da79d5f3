"""Where a source file's statements and functions lie, so that a question about one line parses only its function.

A whole file's syntax tree takes a hundred times the text's memory, and Python does not give most of that back.
"""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

_LAYOUT = {tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT}
_CONTINUES = {"elif", "else", "except", "finally"}


@dataclass(slots=True)
class _Statement:
    column: int
    keyword: str
    name: str
    first_line: int
    last_line: int


@dataclass(frozen=True)
class Outline:
    lines: list[str]
    # Those of the module and of its classes.
    statements: list[_Statement] = field(default_factory=list)
    functions: dict[str, list[_Statement]] = field(default_factory=dict)

    def statement_at(self, line: int) -> ast.Module | None:
        """With the file's own line numbers. None if it cannot be parsed."""
        found = next((each for each in self.statements if each.first_line <= line <= each.last_line), None)
        return self._parse(found) if found else ast.Module([], [])

    def functions_named(self, name: str) -> list[ast.Module | None]:
        return [self._parse(function) for function in self.functions.get(name, ())]

    def _parse(self, statement: _Statement) -> ast.Module | None:
        code = self.lines[statement.first_line - 1 : statement.last_line]
        above = ["if 1:"] if statement.column else []
        try:
            return ast.parse("\n" * (statement.first_line - 1 - len(above)) + "\n".join([*above, *code]))
        except (SyntaxError, ValueError, RecursionError):
            return None


@lru_cache(maxsize=32)
def outline_of(text: str) -> Outline | None:
    """None for text that is not Python."""
    outline = Outline(text.split("\n"))
    enclosing: list[_Statement] = []
    try:
        for line in _logical_lines(text):
            while enclosing and enclosing[-1].column >= line.column + (line.keyword in _CONTINUES):
                enclosing.pop()
            for outer in enclosing:
                outer.last_line = line.last_line
            if line.keyword in (*_CONTINUES, "@"):
                continue
            if line.keyword != "class" and all(outer.keyword == "class" for outer in enclosing):
                outline.statements.append(line)
            if line.keyword == "def":
                outline.functions.setdefault(line.name, []).append(line)
            enclosing.append(line)
    except (tokenize.TokenError, SyntaxError, ValueError):
        return None
    return outline if outline.statements else None


def _logical_lines(text: str) -> Iterator[_Statement]:
    opening: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type not in _LAYOUT and len(opening) < 2:
            opening.append(token)
        if token.type == tokenize.NEWLINE:
            first, second = opening[0], opening[-1]
            yield _Statement(first.start[1], first.string, second.string, first.start[0], token.start[0])
            opening = []
