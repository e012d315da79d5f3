"""Reads the stacks that faulthandler writes: for the probe's signal, and in a crashing worker's output."""

from __future__ import annotations

import re

from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.sources.stacks.source_code import python_stack

_THREAD = re.compile(
    r"^(Current thread|Thread) (0x[0-9a-f]+)(?: \[.*\])? \(most recent call first\):\r?$", re.MULTILINE
)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*?)\r?$', re.MULTILINE)


def parse_stacks(pid: int, text: str) -> tuple[ThreadStack, ...]:
    """The main thread comes first. It alone has an id, since faulthandler prints no kernel ids."""
    parts = _THREAD.split(text)
    stacks: list[ThreadStack] = []
    # faulthandler lists the newest thread first.
    for header, address, body in reversed(list(zip(parts[1::3], parts[2::3], parts[3::3], strict=True))):
        frames = [Frame(function, file, int(line)) for file, line, function in _FRAME.findall(body)]
        tid, name = (None, f"thread {address}") if stacks else (pid, "MainThread")
        stacks.append(python_stack(pid, tid, name, frames, running=header == "Current thread"))
    return tuple(stacks)
