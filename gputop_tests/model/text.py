"""Make text from a test run safe to show, and put numbers into words."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

# This module loads before the test command starts, so it avoids imports that would delay that.
if TYPE_CHECKING:
    from gputop_tests.model.stacks import Frame

_ESCAPE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"
    # A string sequence (OSC, DCS and the like). One that is never closed ends with its line.
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")


def plain(text: str) -> str:
    """Remove escape sequences and control characters, but keep line feeds and tabs."""
    return _ESCAPE.sub("", text)


def colours_only(text: str) -> str:
    """As ``plain``, but colour sequences stay."""
    return _ESCAPE.sub(lambda found: found[0] if COLOUR.fullmatch(found[0]) else "", text)


def one_line(text: str, width: int = 1000) -> str:
    return shorten(re.sub(r"[\n\t\u2028\u2029]", " ", plain(shorten(text, 8 * width))), width)


def shorten(text: str, width: int, mark: str = "...") -> str:
    """Fit text to ``width`` by cutting out its middle, because both ends of a test id matter."""
    if len(text) <= width:
        return text
    if width <= len(mark):
        return text[: max(width, 0)]
    head = (width - len(mark)) // 3
    return text[:head] + mark + text[len(text) - (width - len(mark) - head) :]


def duration(seconds: float) -> str:
    if seconds < 0.95:
        return f"{seconds:.1f} s"
    if seconds < 119.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"


def clock(seconds: float) -> str:
    """Like 4:07 or 1:04:07."""
    minutes, second = divmod(int(min(max(seconds, 0), 1e9)), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.0f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith(('s', 'sh')) else 's'}"


def listed(names: Collection[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(islice(names, most)) + more


def location(frame: Frame) -> str:
    return f"{frame.file}:{frame.line}" if frame.line else frame.file


def brief_location(frame: Frame) -> str:
    return location(frame).rpartition("/")[2]


@lru_cache(4096)
def natural(name: str) -> tuple[str, ...]:
    """A sort key that puts gw2 before gw10."""
    return tuple(part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name))


def failure_gist(report: str) -> str:
    """The line of a failure's report that says most. pytest marks the exception's lines with an E."""
    report = plain(report).strip()
    found = re.search(r"^E +(\S.*)", report, re.MULTILINE)
    return one_line(found[1] if found else report.partition("\n")[0], 300)
