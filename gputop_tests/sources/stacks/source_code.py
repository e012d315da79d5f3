"""What a Python frame's source says: whose code it is, and its text."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable

from gputop_tests.model.stacks import Frame, ThreadStack, starts_child
from gputop_tests.sources import procfs
from gputop_tests.sources.stacks import surroundings

MAX_SOURCE_BYTES = 2 * 1024 * 1024
MAX_FRAMES = 200

_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/(?:python|pypy)[\d.]+t?)/(.+)")


def python_stack(
    pid: int, tid: int | None, name: str, raw: Iterable[Frame], running: bool = False, for_verdict: bool = True
) -> ThreadStack:
    """``raw`` frames have full paths; the result's are short, and the user's own carry their source line.

    Only ``for_verdict`` is the code around them read, since parsing a large file costs more than py-spy does.
    """
    cwd = procfs.link(f"/proc/{pid}/cwd") or procfs.link("/proc/self/cwd") or os.environ.get("PWD", ".")
    frames: list[Frame] = []
    # A loop counts only if no installed package lies between it and the wait: else that package is the one retrying.
    retries, loop, past_caller = False, "", False
    may_wake = has_waker = never_returns = past_fork = False
    alarm_s = 0.0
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
        if own and for_verdict:
            code = surroundings.around(text, frame.line)
            alarm_s = max(alarm_s, surroundings.longest_alarm_s(text))
            if not past_fork:
                never_returns |= code.endless
                may_wake |= code.wakes or (code.goes_on and not never_returns)
                has_waker |= surroundings.releases_what_it_awaits(text, source)
            if not past_caller:
                retries, loop = retries or code.retries, loop or code.loop_header
        past_fork |= starts_child(frames[-1])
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
