"""A gtest binary that runs by itself, outside ctest. Its cases are the tests."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gputop_tests.logformats import gtest
from gputop_tests.sources.proc.side_threads import Background
from gputop_tests.sources.runners import gtest_memory
from gputop_tests.sources.runners.base import ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.outside import Current, lines_with, program, unclaimed

# Only the lines with one of these are parsed.
_CUES = ("[ RUN", "OK ]", "[  FAILED", "[  SKIPPED", "[====")
_ON_KILL = "The case fails and the binary's remaining cases do not run."
_LOOK_EVERY_S = 0.5
_MAX_EARLY_MARKS = 10_000
# Output gives outcomes and misses no case, so memory overrules it only once it has fallen this far behind.
_OUTPUT_LAG_S = 2.0


@dataclass
class _Binary:
    current: Current
    memory: Background[gtest_memory.Reading | None]
    heard_s: float | None = None
    has_failed: bool = False


class GtestRunner(Runner):
    def __init__(self) -> None:
        self._programs = gtest_memory.Programs()
        self._binaries: dict[int, _Binary] = {}
        # What a binary printed before it was found.
        self._marks: deque[gtest.Mark] = deque(maxlen=_MAX_EARLY_MARKS)
        self._looked_s = 0.0
        # The last binary to print had run all its cases, and passed them, before it was found.
        self._passed_unseen = False

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        yield from self._discover(tree, claimed)
        for line in lines_with(_CUES, output):
            if mark := gtest.mark(line):
                self._marks.append(mark)
            elif "==========]" in line:
                yield from self._hear()
                self._passed_unseen = " ran" in line and all(each.outcome != "failed" for each in self._marks)
                self._marks.clear()
                if len(self._binaries) == 1:
                    (binary,) = self._binaries.values()
                    binary.current.info.all_passed = " ran" in line and not binary.has_failed
        yield from self._hear()
        for binary in list(self._binaries.values()):
            yield from self._read_memory(binary)
            # A case that was heard to begin and not to end took the process down with it.
            binary.current.info.finished = binary.heard_s is None or binary.current.test is None

    def forget(self, info: WorkerInfo) -> None:
        del self._binaries[info.pid]

    def close(self) -> None:
        self._binaries.clear()

    def _discover(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo]) -> Iterator[Update]:
        if time.monotonic() - self._looked_s < _LOOK_EVERY_S:
            return
        self._looked_s = time.monotonic()
        found = [pid for pid in unclaimed(tree, claimed) if self._programs.is_gtest(pid)]
        for pid in found:
            # A death test's child is part of its parent's case.
            if tree.parents[pid] not in found:
                info = WorkerInfo("main" if pid == tree.root else program(tree, pid), pid, "gtest", _ON_KILL)
                if pid == tree.root and self._passed_unseen:
                    info.all_passed, info.phase = True, "exit"
                self._binaries[pid] = _Binary(Current(info), gtest_memory.follow(pid))
                yield info

    def _hear(self) -> Iterator[Update]:
        if len(self._binaries) > 1:
            # With several binaries, there is no telling which one printed a line.
            self._marks.clear()
        for binary in list(self._binaries.values()):
            while self._marks:
                mark, binary.heard_s = self._marks.popleft(), time.monotonic()
                binary.has_failed |= mark.outcome == "failed"
                if mark.outcome is None:
                    yield from binary.current.move_to(mark.case)
                elif mark.case == binary.current.test:
                    yield from binary.current.finish(mark.outcome, mark.duration_s)

    def _read_memory(self, binary: _Binary) -> Iterator[Update]:
        reading = binary.memory.latest
        if reading is None or reading.case == binary.current.test:
            return
        if binary.heard_s is None or reading.at_s > binary.heard_s + _OUTPUT_LAG_S:
            binary.heard_s = None
            yield from binary.current.move_to(reading.case)
