"""Where a pytest process is, read from outside: from its environment, its stack, or failing both, its files."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from gputop_tests.logformats import command_lines
from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.model.test_ids import TestId
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.counters import cpu_clock_s, cpu_time_s
from gputop_tests.sources.proc.live_environment import LiveEnvironment
from gputop_tests.sources.stacks import pyspy
from gputop_tests.sources.stacks.tools import StackError

MAX_NAME_CHARACTERS = 16_000

_CURRENT = re.compile(r"(.+) \((setup|call|teardown)\)", re.DOTALL)
_PHASE_HOOKS = {f"pytest_runtest_{phase}": phase for phase in ("setup", "call", "teardown")}
_EXITING = {"pytest_sessionfinish", "pytest_unconfigure", "_ensure_unconfigure"}
_WAITING = ("threading.py", "queue.py")
_XDIST = ("execnet/", "xdist/", "<string>", "<remote exec>")
# py-spy costs some 15 ms, so stacks are read when a process falls quiet outside a test, and then ever more rarely.
_FIRST_GAP_S, _BUSY_GAP_S, _LONGEST_GAP_S = 0.5, 8.0, 16.0
_QUIET_SHARE, _QUIET_FOR_S = 0.05, 0.2


@dataclass(frozen=True, slots=True)
class Position:
    phase: str
    # During collection, the file being imported.
    test: str | None = None
    # An xdist worker that waits for a test, or for the others to finish.
    idle: bool = False
    tid: int | None = None
    # An xdist worker that sleeps before its first test, under --ramp.
    ramping: bool = False

    @property
    def in_test(self) -> bool:
        return self.test is not None and self.phase != "collection"


def position_in_variable(value: str) -> Position | None:
    found = _CURRENT.fullmatch(value)
    return Position(found[2], found[1][:MAX_NAME_CHARACTERS]) if found else None


def position_in_stacks(stacks: Sequence[ThreadStack], is_worker: bool, last_test: str | None) -> Position:
    inside = [stack for stack in stacks if any(frame.file.startswith("_pytest/") for frame in stack.frames)]
    lead = next(iter(inside), None) or next((stack for stack in stacks if stack.tid == stack.pid), None)
    frames = lead.frames[::-1] if lead else ()
    tid = lead.tid if lead and lead.tid != lead.pid else None
    names = [_name(frame) for frame in frames]
    caller = next((frame for frame in reversed(frames) if frame.file not in _WAITING), None)
    idle = is_worker and caller is not None and caller.file.startswith(_XDIST) and "import_path" not in names
    if phase := next(filter(None, map(_PHASE_HOOKS.get, names)), None):
        return Position(phase, _test_in(frames, names, last_test), tid=tid)
    if "_sleep_before_first_test" in names:
        return Position("call", tid=tid, ramping=True)
    if not _EXITING.isdisjoint(names):
        return Position("exit", idle=idle, tid=tid)
    if "pytest_runtestloop" in names:
        return Position("call", idle=idle, tid=tid)
    if inside:
        imported = frames[names.index("import_path") :] if "import_path" in names else ()
        file = next((frame.file for frame in imported if frame.function == "<module>"), None)
        return Position("collection", file, idle, tid)
    # The main program is at the bottom of the stack until the interpreter begins to exit.
    starting = last_test is None and not idle and names[:1] in (["<module>"], ["_run_module_as_main"])
    return Position("collection" if starting else "exit", idle=idle)


def _name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def _test_in(frames: Sequence[Frame], names: list[str], last_test: str | None) -> str | None:
    """Name the test from its stack, for a test that has emptied its environment.

    A stack shows no parameters, so the last id seen is used if it names the same function.
    """
    own = (index for index, frame in enumerate(frames) if frame.own and names[index].startswith("test"))
    if (index := next(own, None)) is None:
        return None
    if last_test and TestId(last_test).function == names[index]:
        return last_test
    return f"{frames[index].file}::{frames[index].function.replace('.', '::')}"


class Reader:
    """Keeps one process's ``position`` up to date. ``read_variables`` and ``study`` can block."""

    def __init__(self, pid: int, is_pytest: bool, is_worker: bool) -> None:
        self._pid = pid
        self._is_worker = is_worker
        self._environment = LiveEnvironment(pid)
        self._found: Position | None = None
        self._last_test: str | None = None
        # PYTEST_CURRENT_TEST, and whether it has outlived its test, as it does after an error in teardown.
        self._variable, self._is_stale = "", False
        # The process's CPU clock at the last read. While it stands still, nothing in it has changed.
        self._cpu_s: float | None = None
        # How long the thread that runs the tests has wanted a CPU: when last measured, and when last studied.
        self._measured: tuple[float, float | None] = (time.monotonic(), self._demand_s())
        self._studied_demand_s: float | None = None
        self._studied_at, self._gap_s = time.monotonic() - _FIRST_GAP_S, _FIRST_GAP_S
        self.is_quiet = self._is_named = False
        self._named_at = 0.0
        self._stack_error: StackError | None = None
        # A script that calls pytest.main shows itself only by what pytest sets.
        self.is_pytest = is_pytest
        self.worker_name: str | None = None
        self.has_environment = False
        # The process runs no tests: it is the probe's supervisor, left over from a monitor that is gone.
        self.is_supervisor = False

    @property
    def position(self) -> Position | None:
        """The last position found, or None before the first read. A worker whose thread is busy is never idle."""
        found = self._found
        return replace(found, idle=False) if found and found.idle and not self.is_quiet else found

    @property
    def refused(self) -> bool:
        return self._environment.refused or bool(self._stack_error and self._stack_error.refused)

    def read_variables(self) -> None:
        """Update the position from the process's environment. This is cheap enough for several times a second."""
        before_s, self._cpu_s = self._cpu_s, cpu_clock_s(self._pid)
        if self._cpu_s is None or self._cpu_s != before_s:
            self._read_environment()
        if self.is_pytest and self._needs_stack():
            self._measure()

    def wants_study(self) -> bool:
        if not self.is_pytest or self._found is None or self._is_blind or not self._needs_stack():
            return False
        if self._measured[1] is not None and self._measured[1] == self._studied_demand_s:
            return False
        return time.monotonic() - self._studied_at >= (self._gap_s if self.is_quiet else _BUSY_GAP_S)

    def study(self) -> None:
        """Update the position from the process's stacks, which costs a run of py-spy."""
        self._studied_at, self._gap_s = time.monotonic(), min(2 * self._gap_s, _LONGEST_GAP_S)
        demand_s = self._demand_s()
        try:
            stacks = pyspy.read_stacks(self._pid)
        except StackError as error:
            self._stack_error = error if error.lasting else None
            if not self._is_named:
                self._found = self._guess()
            return
        self._studied_demand_s = demand_s
        frames = [frame for stack in stacks for frame in stack.frames]
        self.is_supervisor = any(each.function == "supervise" and "probe/" in each.file for each in frames)
        found = position_in_stacks(stacks, self._is_worker, self._last_test)
        exits = found.phase == "exit" and any(_name(each) in (*_EXITING, "_shutdown") for each in frames)
        if not self._is_named or found.idle or exits:
            self._found, self._is_stale, self._is_named = found, True, False

    @property
    def _is_blind(self) -> bool:
        return bool(self._stack_error or self._environment.refused)

    def _needs_stack(self) -> bool:
        """Whether the position must come from a stack, because the environment names no test or may be out of date.

        A name that has stood for a while is doubted, unless pytest's capture of output shows that a test is running.
        """
        if not self._is_named:
            return True
        return time.monotonic() - self._named_at >= _FIRST_GAP_S and not _is_capturing(self._pid)

    def _read_environment(self) -> None:
        variables = self._environment.read(inherited=False)
        if variables is None and self.has_environment and not self._environment.refused:
            # The process has most likely just died, so keep the position in which it was last seen.
            self._cpu_s = None
            return
        self.has_environment = variables is not None
        variables = variables or {}
        self.worker_name = self.worker_name or variables.get("PYTEST_XDIST_WORKER", "")[:100] or None
        self.is_pytest |= "PYTEST_VERSION" in variables or "PYTEST_CURRENT_TEST" in variables
        before, self._variable = self._variable, variables.get("PYTEST_CURRENT_TEST", "")
        if self._variable == before and (self._is_named or (before and self._is_stale)):
            return
        named, self._is_stale = position_in_variable(self._variable), False
        if named:
            self._last_test, self._gap_s = named.test, _FIRST_GAP_S
            self._named_at = self._studied_at = time.monotonic()
            self._found, self.is_quiet = replace(named, tid=self._found.tid if self._found else None), False
        elif self._is_blind or self._found is None or self._is_named:
            self._found = self._guess()
        self._is_named = named is not None

    def _measure(self) -> None:
        now, (then, before_s) = time.monotonic(), self._measured
        if now - then >= _QUIET_FOR_S:
            self._measured = now, (demand_s := self._demand_s())
            self.is_quiet = demand_s is None or before_s is None or demand_s - before_s < _QUIET_SHARE * (now - then)
            if not self.is_quiet:
                self._gap_s = _FIRST_GAP_S if self.has_environment else 4 * _FIRST_GAP_S

    def _demand_s(self) -> float | None:
        """Return how long the tests' thread has run or waited for a CPU.

        Waiting counts too, or a busy machine would make everything look quiet.
        """
        tid = (self._found and self._found.tid) or self._pid
        nanoseconds = sum(map(int, procfs.read(f"/proc/{self._pid}/task/{tid}/schedstat").split()[:2]))
        return nanoseconds / 1e9 if nanoseconds else cpu_time_s(self._pid)

    def _guess(self) -> Position:
        """Guess the position with no test name and no stack.

        A quiet worker is idle unless something shows otherwise.
        """
        if self._is_worker and not self.has_environment:
            with contextlib.suppress(psutil.Error, OSError):
                if test := command_lines.titled_test(psutil.Process(self._pid).cmdline()):
                    return Position("call", test[:MAX_NAME_CHARACTERS])
        phase = "call" if self._is_blind or self._last_test else "collection"
        return Position(phase, idle=self._is_worker and not _is_capturing(self._pid))


def _is_capturing(pid: int) -> bool:
    """Whether standard output is a file with no name, as it is only while pytest runs or imports the user's code."""
    try:
        status = os.stat(f"/proc/{pid}/fd/1")
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 0
