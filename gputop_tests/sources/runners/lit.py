"""LLVM's lit: a row for lit itself, and one for each process of its pool, which shows the test that it is running.

lit waits for ever for a pool process that has died, so a kill ends the test's commands and spares that process.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import psutil

from gputop_tests.logformats import command_lines, lit
from gputop_tests.model.events import Collected
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.side_threads import Background
from gputop_tests.sources.runners import gtest_memory, outside
from gputop_tests.sources.runners.base import ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.outside import Current, children_by_parent, lines_with, unclaimed
from gputop_tests.sources.stacks import pyspy, tools

# Only the lines with one of these are parsed.
_CUES = (" :: ", "-- Testing: ")
_ON_KILL_LIT = "lit ends, and its remaining tests do not run."
_ON_KILL_TEST = "lit fails this test and goes on with the others."
_LOOK_EVERY_S = 0.4
# How long a test that is over waits for lit to print its result. With -s or -q, a pass is never printed.
_RESULT_LAG_S = 0.7
# An environment is read within this time, unless a wedged driver holds the process.
_QUICK_NAME_S = 0.002
_MAX_EARLY_LINES, _MAX_RECORDED = 10_000, 256

# A stack costs tens of milliseconds, so it is read only for a command that has run this long.
_STACK_AFTER_S = 1.0


def is_lit(command: Sequence[str]) -> bool:
    return command_lines.python_program(command) in ("lit", "lit.py", "llvm-lit", "llvm-lit.py")


@dataclass
class _Worker:
    current: Current
    # The worker's children, which are the commands of one RUN line, and the name of their test.
    commands: tuple[int, ...] = ()
    name: Background[str | None] | None = None
    # When its commands were last known to be those of the current test.
    confirmed_s: float = 0.0
    gtest: Background[gtest_memory.Reading | None] | None = None


@dataclass
class _Lit:
    info: WorkerInfo
    workers: dict[int, _Worker] = field(default_factory=dict)
    # The row name of each pool process, so that the process keeps its row after a kill.
    rows: dict[int, str] = field(default_factory=dict)
    # Tests whose end was recorded before lit printed it.
    recorded: list[str] = field(default_factory=list)


class LitRunner(Runner):
    def __init__(self) -> None:
        self._runs: dict[int, _Lit] = {}
        self._programs = gtest_memory.Programs()
        # What lit printed before its process was found.
        self._early: list[str] = []
        self._looked_s = 0.0
        self._ended: set[int] = set()

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        for pid in unclaimed(tree, claimed):
            if is_lit(tree.command(pid)) and not is_lit(tree.command(tree.parents[pid])):
                self._runs[pid] = _Lit(outside.coordinator("lit", pid, "lit", _ON_KILL_LIT))
                yield self._runs[pid].info
        lines, self._early = self._early + lines_with(_CUES, output), []
        if not self._runs:
            # A lit that came and went unseen must not lend its results to the next.
            starts = [index for index, line in enumerate(lines) if lit.total(line) is not None]
            self._early = lines[starts[-1] :][:_MAX_EARLY_LINES] if starts else []
            return
        for line in lines:
            yield from self._hear(line)
        if (now_s := time.monotonic()) - self._looked_s >= _LOOK_EVERY_S:
            self._looked_s, children = now_s, children_by_parent(tree)
            self._ended = set(filter(psutil.pid_exists, self._ended))
            for run in list(self._runs.values()):
                yield from self._find_workers(run, tree, children)
                for pid, worker in list(run.workers.items()):
                    # Only /proc lists a command that has exited and left a daemon holding its output.
                    commands = tuple(sorted(procfs.children(pid) or children.get(pid, [])))
                    yield from self._follow(run, worker, commands, now_s)

    def step_to_end(
        self, info: WorkerInfo, tree: ProcessTree, family: Collection[int], awaited: Sequence[int]
    ) -> Collection[int]:
        if info.coordinator:
            return ()
        below = set(family) - {info.pid}
        commands = {pid for pid in below if tree.parents.get(pid) not in below}
        # A daemon that holds the test's output may have lost its parent before either was seen.
        orphans = {pid for pid in awaited if pid in tree.parents and tree.parents[pid] not in tree.parents}
        for candidates in (commands, orphans - {tree.root}, set(procfs.children(info.pid))):
            if fresh := candidates - self._ended:
                self._ended |= fresh
                return fresh
        # What the worker waits for has survived SIGKILL, so only the worker itself is left to end.
        return ()

    def forget(self, info: WorkerInfo) -> None:
        for run in self._runs.values():
            if worker := run.workers.pop(info.pid, None):
                run.recorded += filter(None, [worker.current.test])
        self._runs.pop(info.pid, None)

    def close(self) -> None:
        self._runs.clear()

    def _hear(self, line: str) -> Iterator[Update]:
        if (total := lit.total(line)) is not None:
            yield Collected(tests=total)
        if not (result := lit.result(line)):
            return
        for run in self._runs.values():
            for worker in run.workers.values():
                if worker.current.test and is_same_test(worker.current.test, result.test):
                    worker.name = worker.gtest = None
                    yield from worker.current.finish(result.outcome)
                    return
            if known := next((each for each in run.recorded if is_same_test(each, result.test)), None):
                run.recorded.remove(known)
                return
        info = next(iter(self._runs.values())).info
        info.steps += 1
        yield from outside.unseen_test(info, result.test, result.outcome, 0.0)

    def _find_workers(self, run: _Lit, tree: ProcessTree, children: Mapping[int, list[int]]) -> Iterator[WorkerInfo]:
        for pid in _pool(run.info.pid, tree, children):
            if pid not in run.workers:
                taken = {row for each in self._runs.values() for row in each.rows.values()}
                row = run.rows.setdefault(pid, outside.free_row(taken))
                info = WorkerInfo(row, pid, "lit", _ON_KILL_TEST, phase="call", finished=True)
                run.workers[pid] = _Worker(Current(info))
                yield info

    def _follow(self, run: _Lit, worker: _Worker, commands: tuple[int, ...], now_s: float) -> Iterator[Update]:
        current, info = worker.current, worker.current.info
        # A worker with no command waits for a test, or for its turn in a parallelism group.
        info.idle = not commands
        if commands != worker.commands:
            worker.commands = commands
            worker.name = worker.gtest = None
            info.steps += 1
            run.info.steps += 1
            if not self._ended.issuperset(commands):
                worker.name = Background.once(partial(_test_name, info.pid, commands, run.info.pid), _QUICK_NAME_S)
        if worker.name and not worker.name.done:
            return
        name = worker.name.latest if worker.name else None
        if name == current.test:
            worker.confirmed_s = now_s
        elif current.test is None or now_s - worker.confirmed_s >= _RESULT_LAG_S:
            run.recorded[:] = [*run.recorded[-_MAX_RECORDED:], *filter(None, [current.test])]
            yield from current.finish()
            if name and any(map(psutil.pid_exists, commands)):
                # lit may be trying again a test that was ended.
                run.recorded[:] = [each for each in run.recorded if each != name]
                worker.confirmed_s = now_s
                yield from current.begin(name)
        if name and name == current.test:
            self._add_case(worker)

    def _add_case(self, worker: _Worker) -> None:
        if not worker.gtest and (binary := next(filter(self._programs.is_gtest, worker.commands), None)):
            worker.gtest = gtest_memory.follow(binary)
        reading = worker.gtest.latest if worker.gtest else None
        worker.current.show_case(reading.case if reading else None)


def _pool(lit_pid: int, tree: ProcessTree, children: Mapping[int, list[int]]) -> Iterator[int]:
    """The processes of lit's pool, by any of multiprocessing's ways to start them."""
    for pid in children.get(lit_pid, ()):
        command = " ".join(tree.command(pid))
        if "multiprocessing.forkserver" in command:
            yield from children.get(pid, ())
        elif "multiprocessing.spawn" in command or is_lit(tree.command(pid)):
            yield pid


def _test_name(worker: int, commands: Sequence[int], folder_of: int) -> str | None:
    """Name the test that ``commands``, the worker's children, belong to. This can block.

    lit itself prints a name only when the test is over. Return None if the commands end before the name is known.
    """
    for pid in commands:
        with contextlib.suppress(psutil.Error, OSError):
            if name := _from_environment(psutil.Process(pid)):
                return name
    time.sleep(_STACK_AFTER_S)
    with contextlib.suppress(psutil.Error, OSError):
        command = psutil.Process(commands[0])
        # The command may not have reached its exec at the first try.
        name = _from_environment(command) or _from_stack(worker, psutil.Process(folder_of).cwd())
        return name or command.name()
    return None


def is_same_test(ours: str, lits: str) -> bool:
    """Whether our name for a test and the name that lit printed mean the same test.

    A name that did not come from lit itself has no suite, and its path may start in another folder.
    """
    if " :: " in ours:
        return ours == lits
    path, other = f"/{ours}", f"/{lits.partition(' :: ')[2]}"
    return path.endswith(other) or other.endswith(path)


def _from_environment(command: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.ZombieProcess):
        variables = command.environ()
        if name := variables.get("LIT_CURRENT_TESTCASE"):
            return str(name)
        # The googletest format runs each binary in shards, and asks it for a report.
        if variables.get("GTEST_OUTPUT", "").startswith("json:") and (words := command.cmdline()):
            shard = (variables.get("GTEST_SHARD_INDEX"), variables.get("GTEST_TOTAL_SHARDS"))
            return "/".join(filter(None, (os.path.basename(words[-1]), *shard)))
    return None


def _from_stack(worker: int, folder: str) -> str | None:
    """Name the test from the worker's stack, for a lit that is too old to set LIT_CURRENT_TESTCASE.

    lit's variable tmpBase is FOLDER/Output/NAME for the test FOLDER/NAME.
    """
    with contextlib.suppress(tools.StackError, ValueError, KeyError, TypeError):
        # Each of py-spy's levels of detail for locals lets a value be 128 characters longer.
        threads = pyspy.dump(worker, 8, 5)
        for frame in (frame for thread in threads for frame in thread["frames"]):
            for variable in frame["locals"] or ():
                if variable["name"] == "tmpBase" and "/Output/" in (variable["repr"] or ""):
                    test_folder, _, name = variable["repr"].strip("\"'").rpartition("/Output/")
                    return str(f"{test_folder}/{name}".removeprefix(f"{folder}/"))
    return None
