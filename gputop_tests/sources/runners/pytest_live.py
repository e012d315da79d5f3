"""pytest with no probe in it: a run that was started without us, or whose command lost the probe on the way."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gputop_tests.logformats import command_lines
from gputop_tests.model import events as ev
from gputop_tests.probe import launchers, protocol
from gputop_tests.sources.proc import procfs, side_threads
from gputop_tests.sources.proc.live_environment import initial_environment
from gputop_tests.sources.runners.base import ProcessTree, Retired, Runner, TestBegan, TestFinished, Update, WorkerInfo
from gputop_tests.sources.runners.outside import ancestors
from gputop_tests.sources.runners.pytest_markers import SuiteMarkers
from gputop_tests.sources.runners.pytest_position import Position, Reader

_SERIAL = "Without xdist this ends the whole pytest run: its remaining tests do not run, and it writes no report."
_RANK = "Every rank of the job ends, and its remaining tests do not run."
_CONTROLLER = "The whole pytest run ends, and it writes no report."
# How long a process that may have the probe is left alone, so that the probe can announce it first.
_PROBE_GRACE_S = 5.0
# A reading that takes longer is stuck, and the process is taken for what its command line says.
_STUCK_S = 2.0
# A kill is checked against the last poll, so a poll waits this long for readings that are fresh.
_FRESH_S = 0.02
_SWEEP_GAP_S, _SURVEY_GAP_S, _SCRIPT_GAP_S = 0.05, 1.0, 2.0
_MAX_SCRIPTS = 64


@dataclass
class _Process:
    pid: int
    command: tuple[str, ...]
    reader: Reader
    is_worker: bool
    # The process is not read before this time.
    due_at: float
    may_have_probe: bool
    seen_at: float = field(default_factory=time.monotonic)
    reading: threading.Lock = field(default_factory=threading.Lock)
    info: WorkerInfo | None = None
    position: Position | None = None
    began: float = 0.0
    # Whether its stack is worth reading. A controller's is not while one of its workers is busy.
    matters: bool = True


class LivePytest(Runner):
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        # Processes that look like pytest but must not be claimed, or not claimed again.
        self._others: set[int] = set()
        self._surveyed: tuple[int, int] = (0, 0)
        self._surveyed_at = self._swept_at = float("-inf")
        self._warned = False
        self._markers = SuiteMarkers()

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        if not self._processes and tree.parents.keys() <= claimed.keys():
            return
        now, size = time.monotonic(), (len(tree.parents), len(claimed))
        if size != self._surveyed or now - self._surveyed_at >= _SURVEY_GAP_S:
            self._surveyed, self._surveyed_at = size, now
            yield from self._survey(tree, claimed)
        if not self._processes:
            return
        self._sweep(now)
        workers = [each for each in self._processes.values() if each.is_worker]
        for process in list(self._processes.values()):
            if process.pid not in tree.parents or process.pid not in self._processes:
                continue
            if process.info or self._is_ready(process, tree, now):
                candidates = [] if process.is_worker else workers
                own = [each for each in candidates if tree.parents.get(each.pid) == process.pid]
                yield from self._follow(process, own, tree)

    def forget(self, info: WorkerInfo) -> None:
        process = self._processes.get(info.pid)
        if process and process.info is info:
            del self._processes[info.pid]
            self._others.add(info.pid)

    def _survey(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo]) -> Iterator[Update]:
        parents = tree.parents
        self._others &= parents.keys()
        probed = {pid for pid, info in claimed.items() if info.runner == "pytest" and not self._is_ours(info)}
        # Neither the probe's supervisor nor its other children are workers.
        supervisors = {
            parents[pid]
            for pid in probed
            if parents.get(pid) in parents and tree.command(parents[pid]) == tree.command(pid)
        }
        self._others |= supervisors.union(each for each in parents if parents[each] in supervisors) - probed
        for pid, process in list(self._processes.items()):
            self._others |= {pid} if process.reader.is_supervisor else set()
            if pid in self._others or pid in probed:
                del self._processes[pid]
                yield from [Retired(process.info)] if process.info else []
            elif not process.info and (tree.command(pid) != process.command or self._is_nested(pid, tree, claimed)):
                del self._processes[pid]
        for pid in sorted(parents.keys() - self._others - probed - self._processes.keys()):
            if not self._is_nested(pid, tree, claimed):
                self._consider(pid, tree)

    def _is_ours(self, info: WorkerInfo) -> bool:
        return info.pid in self._processes and self._processes[info.pid].info is info

    def _is_nested(self, pid: int, tree: ProcessTree, claimed: Mapping[int, WorkerInfo]) -> bool:
        """Whether the process belongs to an existing worker, and so must not become a worker itself.

        What a test starts is part of that test. The exceptions are a controller's xdist workers, and a pytest under
        ctest, whose own test names say more.
        """
        for depth, ancestor in enumerate((pid, *ancestors(tree, pid))):
            info = claimed.get(ancestor)
            if info and info.runner != "ctest":
                at_work = info.test is not None and info.phase != "collection"
                hires = info.runner == "pytest" and (info.coordinator or info.name == "main") and not at_work
                return not (depth == 1 and hires and command_lines.is_xdist_worker(tree.command(pid)))
        return False

    def _consider(self, pid: int, tree: ProcessTree) -> None:
        command = tree.command(pid)
        is_worker = command_lines.is_xdist_worker(command)
        if is_worker and (fields := procfs.stat(f"/proc/{pid}")) and procfs.is_fork(fields):
            # A worker's fork has its command line, and may outlive it.
            return
        is_pytest = is_worker or command_lines.is_pytest(command)
        if is_pytest or (command_lines.is_python(command) and len(self._processes) < _MAX_SCRIPTS):
            may_have_probe = protocol.FOLDER_VARIABLE in initial_environment(pid)
            due_at = time.monotonic() + max(0.0, _PROBE_GRACE_S - tree.age_s(pid)) * may_have_probe
            reader = Reader(pid, is_pytest, is_worker)
            self._processes[pid] = _Process(pid, command, reader, is_worker, due_at, may_have_probe)

    def _sweep(self, now: float) -> None:
        """Read the processes that are due. Each sweep has its own thread, so a stuck read holds up only its process."""
        due = [each for each in self._processes.values() if each.due_at <= now and not each.reading.locked()]
        if not due or now - self._swept_at < _SWEEP_GAP_S:
            return
        self._swept_at, swept = now, threading.Event()

        def read() -> None:
            for process in due:
                if process.reading.acquire(blocking=False):
                    try:
                        process.reader.read_variables()
                    finally:
                        process.reading.release()
                    if not process.reader.is_pytest:
                        process.due_at = now + min(_SCRIPT_GAP_S, now - process.seen_at)
            swept.set()
            for process in due:
                if process.matters and process.reader.wants_study() and process.reading.acquire(blocking=False):
                    try:
                        process.reader.study()
                    finally:
                        process.reading.release()

        if side_threads.start("pytest", read):
            swept.wait(_FRESH_S)

    def _is_ready(self, process: _Process, tree: ProcessTree, now: float) -> bool:
        """Whether enough is known about the process to announce it as a worker or a controller."""
        reader = process.reader
        if not reader.is_pytest or now < process.due_at:
            return False
        # On a busy machine the process may not have loaded the probe yet.
        if process.may_have_probe and reader.position and not (reader.position.in_test or reader.is_quiet):
            return False
        patient = now - process.due_at < _STUCK_S
        # A worker learns its name a moment after it starts.
        if patient and (reader.position is None or (process.is_worker and not (reader.worker_name or reader.refused))):
            return False
        if process.is_worker and reader.has_environment and not reader.worker_name:
            return False
        for depth, pid in enumerate(ancestors(tree, process.pid)):
            if (outer := self._processes.get(pid)) is None:
                continue
            if depth == 0 and process.is_worker and outer.info and outer.info.coordinator:
                return True
            if outer.reader.is_pytest or (outer.reader.position is None and patient):
                return False
        return True

    def _follow(self, process: _Process, workers: list[_Process], tree: ProcessTree) -> Iterator[Update]:
        position, info = process.reader.position or Position("call"), process.info
        hires = bool(workers) or (info.coordinator if info else command_lines.asks_for_workers(process.command))
        coordinates = not process.is_worker and not position.in_test and hires
        if info is None or info.coordinator != coordinates:
            info = process.info = self._new_info(process, coordinates, tree)
            info.phase, info.idle, process.position = position.phase, position.idle, None
            yield info
        yield from self._warn(process.reader)
        busy = [each.info for each in workers if each.info and not each.info.idle]
        process.matters = not busy
        if busy:
            position = Position("collection" if all(each.phase == "collection" for each in busy) else "call")
        command = tree.command(tree.parents[process.pid]) if process.is_worker else process.command
        is_testing = not info.coordinator and position.phase not in ("collection", "exit")
        info.markers_unseen = is_testing and self._markers.may_apply(process.pid, command, position.test)
        before, process.position = process.position, position
        if position == before:
            return
        info.test, info.phase, info.idle, info.tid = position.test, position.phase, position.idle, position.tid
        info.exempt = position.ramping
        info.steps += 1
        info.finished = not position.in_test
        ended, begun = (each.test if each and each.in_test else None for each in (before, position))
        now = time.time()
        if ended and ended != begun:
            yield TestFinished(info, ended, now, "unknown", round(max(0.0, now - process.began), 3))
        if begun and begun != ended:
            process.began = now
            yield TestBegan(info, begun, now)

    def _new_info(self, process: _Process, coordinates: bool, tree: ProcessTree) -> WorkerInfo:
        if coordinates:
            return WorkerInfo("controller", process.pid, "pytest", _CONTROLLER, coordinator=True)
        if not process.is_worker and (membership := launchers.membership(initial_environment(process.pid))):
            return WorkerInfo(f"rank{membership.rank}", process.pid, "pytest", _RANK, membership=membership)
        if not process.is_worker:
            return WorkerInfo("main", process.pid, "pytest", _SERIAL)
        outcome = command_lines.after_a_worker_dies(tree.command(tree.parents[process.pid]))
        return WorkerInfo(process.reader.worker_name or f"worker-{process.pid}", process.pid, "pytest", outcome)

    def _warn(self, reader: Reader) -> Iterator[Update]:
        if reader.refused and not self._warned:
            self._warned = True
            remedy = (
                "On macOS that needs root: use sudo."
                if sys.platform == "darwin"
                else "Use sudo, or set kernel.yama.ptrace_scope to 0; in Docker, add --cap-add SYS_PTRACE."
            )
            summary = (
                f"Cannot read pytest's worker names, tests or stacks: ptrace was refused. {remedy} "
                "CPU, output and GPU checks continue."
            )
            yield ev.Notice(kind="no-test-names", summary=summary)
