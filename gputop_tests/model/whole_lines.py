"""Puts together the lines of a stream that comes in pieces."""

from __future__ import annotations

# Only this many characters of a line are read.
MAX_LINE = 4096


class WholeLines:
    """Each stream needs its own, or one's text would land in the middle of another's line."""

    def __init__(self) -> None:
        self._rest = ""

    def completed_by(self, piece: str) -> str:
        lines, end, rest = (self._rest + piece).rpartition("\n")
        self._rest = rest[:MAX_LINE]
        return lines + end
