"""The lines of a stack dump from faulthandler, and from pytest-timeout, which prints much the same."""

from __future__ import annotations

import re
from typing import NamedTuple

from gputop_tests.model.stacks import Frame

_THREAD = re.compile(r"(Current thread|Thread) (0x[0-9a-f]+)\b|Stack \(most recent|~+ Stack of ")
_FRAME = re.compile(r'\s*File "(.{1,4096}?)", line (\d{1,9})(,?) in (\S{1,500})')


class ThreadLine(NamedTuple):
    # Empty where the dump gives none.
    address: str
    # This thread crashed, or took the signal.
    is_current: bool


class FrameLine(NamedTuple):
    frame: Frame
    # True for the traceback format, which pytest-timeout uses. faulthandler starts with the innermost frame.
    outermost_first: bool


def parse_line(line: str) -> ThreadLine | FrameLine | None:
    if thread := _THREAD.match(line):
        return ThreadLine(thread[2] or "", thread[1] == "Current thread")
    if frame := _FRAME.match(line):
        return FrameLine(Frame(frame[4], frame[1], int(frame[2])), bool(frame[3]))
    return None
