"""unittest, run as a module or from a script, as PyTorch's suite does. The test is named from the stack."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gputop_tests.logformats import command_lines
from gputop_tests.model.stacks import is_own_code
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.counters import cpu_clock_s
from gputop_tests.sources.proc.side_threads import Background
from gputop_tests.sources.runners.base import ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.outside import Current, program, unclaimed
from gputop_tests.sources.runners.pytest_position import Position
from gputop_tests.sources.stacks import pyspy, tools

_ON_KILL = "The test fails and this process's remaining tests do not run."
# A stack costs tens of milliseconds. One is read when the process falls quiet, and otherwise only this often.
_READ_EVERY_S = 5.0
_GIVEN_UP_EVERY_S = 30.0
_LOOK_EVERY_S = 0.25
_QUIET_SHARE = 0.05
_MAX_EARLY_READINGS = 4.0
_MAX_WATCHED = 64

_MENTIONS_TESTS = re.compile(r"(?i)test")
_OBJECT = re.compile(r"<(\w+) at 0x")
_PHASES = {
    **dict.fromkeys(("_callSetUp", "setUpClass", "setUpModule"), "setup"),
    **dict.fromkeys(("_callTearDown", "_callCleanup", "tearDownClass", "tearDownModule"), "teardown"),
}


@dataclass
class _Process:
    positions: Background[Position | None]
    current: Current | None = None


class UnittestRunner(Runner):
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        free = set(unclaimed(tree, claimed))
        for pid in free - self._processes.keys():
            if len(self._processes) < _MAX_WATCHED and _may_run_tests(tree, pid):
                self._processes[pid] = _Process(Background(_positions(pid), _LOOK_EVERY_S))
        for pid, process in list(self._processes.items()):
            if process.current is None and pid not in free:
                del self._processes[pid]
            elif position := process.positions.latest:
                if process.current is None:
                    name = "main" if pid == tree.root else _script(tree.command(pid))
                    # From outside, an exit in the middle of a test looks like any other.
                    process.current = Current(WorkerInfo(name, pid, "unittest", _ON_KILL, finished=True))
                    yield process.current.info
                yield from process.current.move_to(position.test)
                process.current.info.steps += process.current.info.phase != position.phase
                process.current.info.phase = position.phase

    def forget(self, info: WorkerInfo) -> None:
        del self._processes[info.pid]

    def close(self) -> None:
        self._processes.clear()


def position_in(frames: list[dict[str, Any]], folder: str) -> Position | None:
    """Find the test and phase in py-spy's frames, outermost first. None unless unittest's own runner is running."""
    ours = [index for index, frame in enumerate(frames) if re.search(r"/unittest/\w+\.py$", frame["filename"])]
    if not any(frames[index]["filename"].endswith("/suite.py") for index in ours):
        return None
    if any("/_pytest/" in frame["filename"] for frame in frames):
        return None
    # From Python 3.11 on, py-spy puts the class before a method's name.
    frames = [frame | {"name": frame["name"].rpartition(".")[2]} for frame in frames]
    case = next((i for i in ours if frames[i]["filename"].endswith("/case.py") and frames[i]["name"] == "run"), None)
    inner = frames[ours[0] if case is None else case + 1 :]
    phase = next(filter(None, (_PHASES.get(frame["name"]) for frame in inner)), "call")
    own = [frame for frame in inner if is_own_code(frame["filename"])]
    # Decorators put functions with names like test_wrapper around the test.
    tests = [frame for frame in (*own, *inner) if frame["name"].startswith("test") or frame["name"] == "runTest"]
    frame = next(iter((tests if phase == "call" else []) or own), None)
    if frame is None or (case is None and phase == "call"):
        return Position(phase)
    # The test's class may have inherited the method, or been generated, as PyTorch's are for each device.
    variables = frames[case]["locals"] if case is not None else frame["locals"]
    owner = next((_OBJECT.match(each["repr"] or "") for each in variables or () if each["name"] == "self"), None)
    parts = [_module(frame["filename"], folder), owner[1] if owner else "", frame["name"]]
    return Position(phase, ".".join(filter(None, parts)))


def _may_run_tests(tree: ProcessTree, pid: int) -> bool:
    command = tree.command(pid)
    if not program(tree, pid).lower().startswith(("python", "pypy")) or "-c" in command:
        return False
    names = [os.path.basename(word) for word in command[1:]]
    is_other = command_lines.split_at_pytest(command) or {"gputop_tests", "gputop-tests"} & set(names)
    return not is_other and any(map(_MENTIONS_TESTS.search, names))


def _script(command: tuple[str, ...]) -> str:
    return next((os.path.basename(word) for word in command[1:] if word.endswith(".py")), "unittest")


def _positions(pid: int) -> Iterator[Position | None]:
    position = None
    cpu_s, cpu_when_read_s = cpu_clock_s(pid), None
    # Until unittest appears in a stack, readings grow rarer, since the process may be some other script.
    read_s, interval_s = time.monotonic(), 1.0
    # A process that keeps falling quiet earns one early reading in each interval, and may save up a few.
    allowance = _MAX_EARLY_READINGS
    while True:
        yield position
        before_s, cpu_s = cpu_s, cpu_clock_s(pid)
        allowance = min(allowance + _LOOK_EVERY_S / _READ_EVERY_S, _MAX_EARLY_READINGS)
        if cpu_s is not None and cpu_s == cpu_when_read_s:
            continue
        if time.monotonic() - read_s < (_READ_EVERY_S if position else interval_s):
            quiet = cpu_s is not None and before_s is not None and cpu_s - before_s < _QUIET_SHARE * _LOOK_EVERY_S
            if not quiet or allowance < 1:
                continue
            allowance -= 1
        read_s, cpu_when_read_s = time.monotonic(), cpu_s
        interval_s = min(2 * interval_s, _GIVEN_UP_EVERY_S)
        try:
            threads = pyspy.dump(pid, 1, 5)
            folder = procfs.link(f"/proc/{pid}/cwd")
            found = next(filter(None, (position_in(thread["frames"][::-1], folder) for thread in threads)), None)
        except (tools.StackError, ValueError, KeyError, TypeError) as error:
            # The stack probably changed while it was read. No name is better than an old one.
            position, cpu_when_read_s = position and Position("call"), None
            if isinstance(error, tools.StackError) and error.refused:
                yield position
                return
        else:
            position = found or (position and Position("exit"))


def _module(file: str, folder: str) -> str:
    """Return the file's module name, as ``python -m unittest`` would take it in the process's folder."""
    inside = file.startswith(folder + "/") and folder
    return (file[len(folder) + 1 :] if inside else os.path.basename(file)).removesuffix(".py").replace("/", ".")
