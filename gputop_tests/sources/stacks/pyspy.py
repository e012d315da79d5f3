"""Python stacks through py-spy."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from gputop_tests.model.stacks import Frame, ThreadStack, is_own_code, is_plumbing, shortened
from gputop_tests.sources.proc import memory, procfs
from gputop_tests.sources.proc.live_environment import initial_environment
from gputop_tests.sources.stacks import tools
from gputop_tests.sources.stacks.source_code import LoopNames, loop_names, python_stack
from gputop_tests.sources.stacks.tools import StackError

_PTHREAD_BYTES = 1024
_FRAMES_IN_STATE = 40
_RUNNER = ("_pytest/", "pluggy/", "xdist/", "execnet/", "asyncio/")
_COLLECTIONS = ("[", "{", "<collections.deque ", "<set ", "<bytearray ")
# A quoted text within a value. py-spy does not escape the quotes inside it.
_TEXT = re.compile(r"(?:^|(?<=[\[({ ]))[\"'].*?(?:[\"'](?=[,:\])}]|$)|$)")
# Such as an id or a date.
_NUMBERED_WORD = re.compile(r"[\w.:-]*\d[\w.:-]*")
# An address, a fraction or a Unix time.
_CLOCKLIKE = re.compile(r"0x[\da-f]+|-?\d+\.\d+|\d{10,}")
_FAILURES_THAT_LAST, _MAX_REMEMBERED = 3, 4096

_Names = Callable[[str, str, int], LoopNames]

# How often each pid's stacks could not be read. One success sets it to minus infinity for good.
_failures: dict[int, float] = {}


def is_python(pid: int, name: str) -> bool:
    if name.lower().startswith(("python", "pytest", "py.test")):
        return True
    program = os.path.basename(procfs.link(f"/proc/{pid}/exe"))
    return program.startswith("python") or "/libpython" in procfs.read_all(f"/proc/{pid}/maps")


def read_stacks(
    pid: int, native: bool = False, timeout_s: float = 3.0, with_state: bool = False
) -> tuple[ThreadStack, ...]:
    """The process's Python stacks. ``native`` pauses the process, so use it once an incident, never on a timer."""
    try:
        threads = dump(pid, int(with_state), timeout_s, native)
        tids = procfs.thread_ids(pid)
        # A pool's threads share one stack, whose source need only be read once.
        annotate = cache(lambda frames: python_stack(pid, None, "", frames))
        names = cache(partial(loop_names, pid))
        return tuple(_stack(pid, thread, tids, annotate, names) for thread in reversed(threads))
    except StackError as error:
        _count_failure(pid, error)
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StackError("py-spy's answer could not be read") from None


def read_rank(pid: int) -> int | None:
    """The process's rank, from a launcher's environment variable or else from a function's argument.

    ``torch.multiprocessing`` only passes an argument. No other local variable is kept.
    """
    variables = initial_environment(pid)
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"):
        if variables.get(name, "").isdecimal():
            return int(variables[name])
    with contextlib.suppress(StackError, ValueError, KeyError, TypeError):
        threads = dump(pid, 1, 3)
        for frame in (frame for thread in threads for frame in reversed(thread["frames"])):
            for local in frame["locals"] or ():
                named = local["name"] == "rank" or (frame["name"], local["name"]) == ("_wrap", "i")
                if named and local["arg"] and str(local["repr"]).isdecimal():
                    return int(local["repr"])
    return None


def dump(pid: int, locals_level: int, timeout_s: float, native: bool = False) -> Any:
    """py-spy's parsed JSON. A higher ``locals_level`` gives longer values. Raises StackError and ValueError."""
    options = ["--native" if native else "--nonblocking", *["--locals"] * locals_level]
    try:
        threads = json.loads(tools.run("py-spy", ["dump", "--json", *options, "--pid", str(pid)], timeout_s))
    except StackError as error:
        if not error.refused:
            raise
        threads = tools.ask_ancestor(["python", pid, native, locals_level > 0], native, timeout_s)
    _failures[pid] = -math.inf
    return threads


def _count_failure(pid: int, error: StackError) -> None:
    """Mark the error as lasting once a process that has never been read fails several times.

    A process that is starting or ending fails now and then, but one whose Python is unreadable always does.
    """
    if len(_failures) > _MAX_REMEMBERED:
        _failures.clear()
    _failures[pid] = count = _failures.get(pid, 0) + 1
    error.repeated = count >= _FAILURES_THAT_LAST
    error.lasting |= error.repeated


def _stack(
    pid: int,
    thread: dict[str, Any],
    tids: dict[int, int],
    annotate: Callable[[tuple[Frame, ...]], ThreadStack],
    names: _Names,
) -> ThreadStack:
    tid, is_running = _tid(pid, thread, tids), bool(thread["active"])
    if is_running and tid and tid != thread.get("os_thread_id"):
        # py-spy calls a thread active if it cannot find its id, as for every thread before Python 3.11.
        is_running = procfs.state(pid, tid) in ("R", "")
    return replace(
        annotate(tuple(map(_frame, thread["frames"]))),
        tid=tid,
        name=str(thread["thread_name"] or ""),
        owns_gil=bool(thread["owns_gil"]),
        running=is_running,
        state=_state(pid, thread["frames"]),
        # The variables of a running thread can be read half changed.
        mark=None if is_running else _mark(pid, thread["frames"], names),
    )


def _state(pid: int, frames: list[dict[str, Any]]) -> int | None:
    """A hash of the frames and their variables, which keeps no value.

    The innermost line number is left out, since a spin goes round a few lines.
    """
    if not frames or all(frame["locals"] is None for frame in frames):
        return None
    files = ((each, shortened(each["filename"])) for each in frames)
    frames = [each for each, file in files if not is_plumbing(file) and not file.startswith("asyncio/")][
        :_FRAMES_IN_STATE
    ]
    variables = [each for frame in frames for each in frame["locals"] or ()]
    values = [(each["addr"], each["repr"], _length(pid, each)) for each in variables]
    return hash((*(frame["name"] for frame in frames), *(frame["line"] for frame in frames[1:]), *values))


def _mark(pid: int, frames: list[dict[str, Any]], names: _Names) -> tuple[int, int] | None:
    """Hashes of the functions that hold a sign of how far a loop has got, and of those signs. They keep no value."""
    signs = []
    for frame in frames[:_FRAMES_IN_STATE]:
        file = shortened(frame["filename"])
        if frame["locals"] and not (is_plumbing(file) or file.startswith(_RUNNER)):
            loops, is_own = names(frame["filename"], frame["name"], frame["line"]), is_own_code(frame["filename"])
            signs += [(frame["name"], sign) for each in frame["locals"] if (sign := _sign(pid, each, loops, is_own))]
    return (hash(frozenset(function for function, _ in signs)), hash(tuple(signs))) if signs else None


def _sign(pid: int, variable: dict[str, Any], loops: LoopNames, is_own: bool) -> object:
    """What a variable says of its loop's progress. A loop that is stuck has counters, clocks and fresh objects too."""
    name, value = variable["name"], str(variable["repr"])
    if name in loops.items or (name in loops.tested and value.isdecimal()):
        return value
    if not (is_own and value.startswith(("(", '"', "'", *_COLLECTIONS))):
        return None
    without_numbers = _TEXT.sub(lambda text: _NUMBERED_WORD.sub("", text[0]), value)
    return _CLOCKLIKE.sub("", without_numbers), _length(pid, variable)


def _length(pid: int, variable: dict[str, Any]) -> bytes:
    """A collection's or long text's length, read from the object's third word, because py-spy cuts long ones short."""
    value = str(variable["repr"])
    has_length = value.startswith(_COLLECTIONS) or value.endswith('..."')
    return memory.read(pid, variable["addr"] + 16, 8) if has_length else b""


def _frame(frame: dict[str, Any]) -> Frame:
    function, file, line = str(frame["name"]), str(frame["filename"]), int(frame["line"])
    if not frame.get("module"):
        return Frame(function, file, line)
    return Frame("" if function.startswith("0x") else function, os.path.basename(file), line, native=True)


def _tid(pid: int, thread: dict[str, Any], tids: dict[int, int]) -> int | None:
    given = thread.get("os_thread_id")
    if given in tids:
        return tids[given]
    # The id that Python records is stale after a fork and absent before 3.11; the pthread struct always has it.
    words = struct.iter_unpack("i4x", memory.read(pid, thread["thread_id"], _PTHREAD_BYTES))
    found = next((tids[word] for (word,) in words if word in tids and word > 2), None)
    return pid if found is None and thread["thread_name"] == "MainThread" else found
