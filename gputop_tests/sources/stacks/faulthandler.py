"""Reads the stacks that faulthandler writes: for the probe's signal, and in a crashing worker's output."""

from __future__ import annotations

from gputop_tests.logformats.faulthandler import ThreadLine, parse_line
from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.sources.stacks.source_code import python_stack


def parse_stacks(pid: int, text: str) -> tuple[ThreadStack, ...]:
    """The dump's stacks, the main thread's first. Only that one gets an id, since faulthandler prints no kernel ids."""
    threads: list[tuple[ThreadLine, list[Frame]]] = []
    for line in filter(None, map(parse_line, text.split("\n"))):
        if isinstance(line, ThreadLine):
            threads.append((line, []))
        elif threads and not line.outermost_first:
            threads[-1][1].append(line.frame)
    stacks: list[ThreadStack] = []
    # faulthandler lists the newest thread first.
    for thread, frames in reversed(threads):
        if thread.address:
            tid, name = (None, f"thread {thread.address}") if stacks else (pid, "MainThread")
            stacks.append(python_stack(pid, tid, name, frames, running=thread.is_current))
    return tuple(stacks)
