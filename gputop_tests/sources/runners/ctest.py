"""ctest: a row for ctest itself, and one for each test that it is running."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import psutil

from gputop_tests.logformats import ctest, gtest
from gputop_tests.model.events import Collected
from gputop_tests.sources.proc.side_threads import Background
from gputop_tests.sources.runners import gtest_memory, outside
from gputop_tests.sources.runners.base import Died, Printed, ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.ctest_files import TestList
from gputop_tests.sources.runners.outside import Current, family, lines_with, program, program_and_script, unclaimed

# Only the lines with one of these are parsed.
_CUES = (": ",)
_ON_KILL_CTEST = "ctest ends, and its remaining tests do not run."
_ON_KILL_TEST = "ctest fails this test and goes on with the others."
# How long a process may go without a name before it is called after its program.
_NAMING_S = 1.5
_LOOK_EVERY_S = 0.4
_MAX_STARTED = 4096
_SIGNALS = {
    "SegFault": signal.SIGSEGV,
    "aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Numerical": signal.SIGFPE,
    "killed": signal.SIGKILL,
    "terminated": signal.SIGTERM,
}


@dataclass
class _Test:
    current: Current
    seen_s: float
    candidates: Background[Collection[str]] | None = None
    # The gtest binary in its family.
    binary: int | None = None
    looked_s: float = 0.0
    memory: Background[gtest_memory.Reading | None] | None = None
    # The gtest case, as ctest -V shows it.
    heard_case: str | None = None
    # ctest has printed its result.
    over: bool = False


@dataclass
class _Ctest:
    info: WorkerInfo
    listing: Background[TestList | None] | None = None
    tests: dict[int, _Test] = field(default_factory=dict)
    # The tests that the output says are running, keyed by number, in the order in which they began.
    started: dict[int, str] = field(default_factory=dict)
    # Tests whose end the engine recorded before ctest printed it, or that another runner took over.
    recorded: set[str] = field(default_factory=set)
    counted: bool = False

    def named(self, name: str | None) -> _Test | None:
        return next(
            (test for test in self.tests.values() if name and test.current.test == name and not test.over), None
        )


class CtestRunner(Runner):
    def __init__(self) -> None:
        self._runs: dict[int, _Ctest] = {}
        self._programs = gtest_memory.Programs()

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        now_s = time.monotonic()
        for pid in unclaimed(tree, claimed):
            if program(tree, pid) == "ctest" and tree.parents[pid] not in self._runs:
                self._runs[pid] = _Ctest(outside.coordinator("ctest", pid, "ctest", _ON_KILL_CTEST))
                yield self._runs[pid].info
        for run in list(self._runs.values()):
            if len(self._runs) == 1:
                for line in lines_with(_CUES, output):
                    yield from _hear(run, line)
            else:
                # With several ctests, there is no telling which one printed a line.
                run.started.clear()
            yield from self._find_tests(run, tree, claimed, now_s)
            yield from _name_tests(run, tree, now_s)
            for test in run.tests.values():
                self._add_case(test, tree, now_s)

    def forget(self, info: WorkerInfo) -> None:
        for run in self._runs.values():
            test = run.tests.pop(info.pid, None)
            if test and not test.over and test.current.test in run.started.values():
                run.recorded.add(test.current.test or "")
        self._runs.pop(info.pid, None)

    def close(self) -> None:
        self._runs.clear()

    def _find_tests(
        self, run: _Ctest, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], now_s: float
    ) -> Iterator[WorkerInfo]:
        for pid in sorted(pid for pid, parent in tree.parents.items() if parent == run.info.pid and pid not in claimed):
            taken = {test.current.info.name for each in self._runs.values() for test in each.tests.values()}
            info = WorkerInfo(outside.free_row(taken), pid, "ctest", _ON_KILL_TEST, phase="call", finished=True)
            run.tests[pid] = _Test(Current(info), now_s)
            run.info.steps += 1
            yield info

    def _add_case(self, test: _Test, tree: ProcessTree, now_s: float) -> None:
        info = test.current.info
        if test.current.test is None or test.over or info.pid not in tree.parents:
            return
        if test.binary not in tree.parents and now_s - test.looked_s >= _LOOK_EVERY_S:
            # A script may run the binary, or several in turn.
            test.binary, test.looked_s = next(filter(self._programs.is_gtest, family(tree, info.pid)), None), now_s
            test.memory = gtest_memory.follow(test.binary) if test.binary else None
        reading = test.memory.latest if test.memory else None
        test.current.show_case(reading.case if reading else test.heard_case)


def _hear(run: _Ctest, line: str) -> Iterator[Update]:
    if (number := ctest.speaker(line)) is not None:
        if test := run.named(run.started.get(number)):
            if mark := gtest.mark(line):
                test.heard_case = mark.case if mark.outcome is None else None
            yield Printed(test.current.info, line.partition(": ")[2] + "\n")
    elif start := ctest.started(line):
        if len(run.started) < _MAX_STARTED:
            run.started[start.number] = start.name
        if test := run.named(start.name):
            # It was named before this line came. Its result will be printed too, and is worth waiting for.
            test.current.info.finished = False
        run.info.steps += 1
    elif result := ctest.result(line):
        if result.total and not run.counted:
            run.counted = True
            yield Collected(tests=result.total)
        run.started.pop(result.number, None)
        run.info.steps += 1
        yield from _record(run, result)


def _record(run: _Ctest, result: ctest.Result) -> Iterator[Update]:
    if result.name in run.recorded:
        run.recorded.remove(result.name)
    elif test := run.named(result.name):
        test.over, info = True, test.current.info
        if result.crashed and (number := next((n for word, n in _SIGNALS.items() if word in result.status), None)):
            yield Died(info, int(number))
        else:
            info.finished = True
            yield from test.current.finish(result.outcome, result.duration_s)
    else:
        yield from outside.unseen_test(run.info, result.name, result.outcome, result.duration_s)


def _name_tests(run: _Ctest, tree: ProcessTree, now_s: float) -> Iterator[Update]:
    # The tree is older than the output, so it may hold a process whose result has been recorded.
    unnamed = [t for pid, t in run.tests.items() if t.current.test is None and not t.over and psutil.pid_exists(pid)]
    if not unnamed:
        return
    if run.listing is None:
        run.listing = Background.once(partial(_read_listing, run.info.pid))
    named = {test.current.test for test in run.tests.values() if not test.over} | run.recorded
    waiting = [name for name in run.started.values() if name not in named]
    known = {test.current.info.pid: test.candidates.latest if test.candidates else None for test in unnamed}
    for test in unnamed:
        info, candidates = test.current.info, known[test.current.info.pid]
        # Until its exec, a new process is a copy of ctest.
        if (listing := run.listing.latest) and not candidates and (not test.candidates or test.candidates.done):
            test.candidates = Background.once(partial(_candidates, info.pid, listing))
        overdue = now_s - test.seen_s >= (_NAMING_S if run.listing.done else 10 * _NAMING_S)
        if not (candidates or overdue):
            continue
        # ctest prints each Start just before it starts the process, so order tells equal commands apart.
        alike = [pid for pid in known if not candidates or known[pid] == candidates]
        names = [name for name in waiting if not candidates or name in candidates]
        if candidates and len(candidates) == 1:
            (name,) = candidates
        elif len(names) == len(alike):
            name = names[alike.index(info.pid)]
        elif not overdue or not (name := program_and_script(tree.command(info.pid))):
            continue
        # If ctest is going to print this test's result, the engine should wait for that line.
        info.finished = name not in waiting
        yield from test.current.begin(name, tree.age_s(info.pid))


def _read_listing(pid: int) -> TestList | None:
    """Read the tests of the build that this ctest runs.

    ctest changes its directory as it starts each test, so the build is found from the log that it keeps open.
    """
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        logs = (file.path for file in process.open_files() if "/Testing/Temporary/" in file.path)
        folder = next(logs, process.cwd()).partition("/Testing/Temporary/")[0]
        root = f"/proc/{pid}/root"
        return TestList(folder, root if os.path.isdir(root) else "")
    return None


def _candidates(pid: int, listing: TestList) -> Collection[str]:
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        return listing.names(process.cmdline(), process.cwd(), process.environ())
    return ()
