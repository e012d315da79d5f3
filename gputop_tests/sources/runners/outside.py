"""What the runners that watch from outside, with no probe, have in common."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Container, Iterator, Mapping, Sequence

from gputop_tests.model.text import plain
from gputop_tests.model.whole_lines import MAX_LINE
from gputop_tests.sources.runners.base import ProcessTree, TestBegan, TestFinished, Update, WorkerInfo


def lines_with(cues: Sequence[str], output: str) -> list[str]:
    """The lines that contain one of the cues, as plain text."""
    if not any(cue in output for cue in cues):
        return []
    return [plain(line[:MAX_LINE]) for line in re.split("[\r\n]", output) if any(cue in line for cue in cues)]


class Current:
    """Tracks a worker's current test, and yields the updates for each test that begins or finishes."""

    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self.test: str | None = None
        self._began = 0.0

    def begin(self, test: str, age_s: float = 0.0) -> Iterator[Update]:
        yield from self.finish()
        self.test, self._began = test, time.time() - age_s
        self.info.test, self.info.phase = test, "call"
        self.info.steps += 1
        yield TestBegan(self.info, test, self._began)

    def finish(self, outcome: str = "unknown", duration_s: float | None = None) -> Iterator[Update]:
        if self.test is not None:
            test, self.test, now = self.test, None, time.time()
            self.info.test, self.info.phase = None, "teardown"
            self.info.steps += 1
            yield TestFinished(self.info, test, now, outcome, now - self._began if duration_s is None else duration_s)

    def move_to(self, test: str | None) -> Iterator[Update]:
        if test != self.test:
            yield from self.begin(test) if test else self.finish()

    def show_case(self, case: str | None) -> None:
        """Add the running gtest case to the test's name, unless gtest_discover_tests has named the test after it."""
        name = f"{self.test}::{case}" if self.test and case and case not in self.test else self.test
        self.info.steps += self.info.test != name
        self.info.test = name


def coordinator(name: str, pid: int, runner: str, on_kill: str) -> WorkerInfo:
    """The row of a runner's own process, whose exit is never a crash."""
    return WorkerInfo(name, pid, runner, on_kill, coordinator=True, phase="call", finished=True)


def free_row(taken: Container[str]) -> str:
    return next(row for slot in itertools.count(1) if (row := f"job{slot}") not in taken)


def unseen_test(info: WorkerInfo, test: str, outcome: str, duration_s: float) -> Iterator[Update]:
    """Record a test that was over before any worker was seen to run it."""
    yield TestBegan(info, test, time.time() - duration_s)
    yield TestFinished(info, test, time.time(), outcome, duration_s)


def program(tree: ProcessTree, pid: int) -> str:
    command = tree.command(pid)
    return os.path.basename(command[0]) if command else ""


def program_and_script(command: tuple[str, ...]) -> str:
    """Name a command by its program and its script. Other arguments are left out, since they can be secrets."""
    files = [word for word in command[1:3] if word.endswith((".py", ".sh", ".cmake")) and not re.search("[= ]", word)]
    return " ".join(os.path.basename(word) for word in (*command[:1], *files))


def unclaimed(tree: ProcessTree, claimed: Mapping[int, WorkerInfo]) -> list[int]:
    """The processes that belong to no worker. What a test starts is part of that test, whatever it is."""
    if tree.parents.keys() <= claimed.keys():
        return []
    return [pid for pid in tree.parents if pid not in claimed and claimed.keys().isdisjoint(ancestors(tree, pid))]


def ancestors(tree: ProcessTree, pid: int) -> Iterator[int]:
    """Yield the process's ancestors within the run, nearest first."""
    parents = tree.parents
    for _ in parents:
        if (pid := parents.get(pid, 0)) not in parents:
            return
        yield pid


def children_by_parent(tree: ProcessTree) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, parent in sorted(tree.parents.items()):
        children.setdefault(parent, []).append(pid)
    return children


def family(tree: ProcessTree, head: int) -> Iterator[int]:
    """The process and its descendants, nearest first."""
    generation = {head}
    for _ in tree.parents:
        yield from sorted(generation)
        if not (generation := {pid for pid, parent in tree.parents.items() if parent in generation}):
            return
