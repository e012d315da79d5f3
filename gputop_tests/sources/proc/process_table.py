"""The processes of a run and their counters, kept cheaply enough to refresh on every tick."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import psutil

from gputop_tests.model.processes import Usage
from gputop_tests.probe import protocol
from gputop_tests.sources.proc import live_environment, procfs, side_threads
from gputop_tests.sources.proc.counters import Counters, read_counters
from gputop_tests.sources.proc.exits import Exit, ExitCodes

_IDLE = Usage()
_YOUNG_S = 3.0
_HIGHEST_PID = 2**31 - 1


@dataclass(slots=True, kw_only=True)
class Ancestor:
    pid: int
    # The process that it came from, which may be gone by now.
    origin: Ancestor | None = None


@dataclass(slots=True)
class Tracked(Ancestor):
    # psutil checks the process's identity before each signal, so a reused pid is safe.
    handle: psutil.Process
    counters: Counters
    in_run: bool = False
    # Its parent had gone before it was first seen.
    is_orphan: bool = False
    usage: Usage = _IDLE
    command: tuple[str, ...] | None = None
    # The CPU time of children that were seen to die. Reaping adds it to this process's own.
    bequeathed_s: float = 0.0


class ProcessTable:
    """``keeper`` is the subreaper to which the run's orphans fall, if there is one."""

    def __init__(self, root: int, keeper: int | None = None) -> None:
        self.root = root
        self._keeper = keeper
        self._machine: dict[int, int] = {}
        self._last_pid = ""
        self.tracked: dict[int, Tracked] = {}
        self._just_dead: deque[Tracked] = deque(maxlen=256)
        # Each live process of the run, and its parent.
        self.parents: dict[int, int] = {}
        self._exit_codes = ExitCodes()
        # The run's processes that have lately ended, if their exit codes are known.
        self.exits: deque[Exit] = deque(maxlen=256)
        # Changes whenever a process joins or leaves the run.
        self.version = 0
        if first := self._track(root):
            self._join(first, None)
        self.discover()

    def command(self, pid: int) -> tuple[str, ...]:
        process = self.tracked.get(pid)
        if process is None:
            return ()
        if process.command is None:
            process.command = ()
            if self.age_s(pid) < _YOUNG_S:
                _read_command(process)
            else:
                # The read blocks for as long as a wedged driver holds the process's memory map.
                side_threads.start("command", lambda: _read_command(process), 0.2)
        return process.command

    def age_s(self, pid: int) -> float:
        try:
            # psutil's start time can be a second out.
            process = self.tracked[pid]
            return max(0.0, process.counters.age_s() or time.time() - process.handle.create_time())
        except (KeyError, psutil.Error):
            return 0.0

    def discover(self) -> None:
        """Take in the run's new processes."""
        last_pid = procfs.read("/proc/loadavg").rpartition(" ")[2]
        if last_pid.strip("0\n") and last_pid == self._last_pid:
            return
        self._last_pid = last_pid
        known, self._machine = self._machine, {}
        born = []
        for pid in psutil.pids():
            if pid in known:
                self._machine[pid] = known[pid]
            elif (parent := _parent_of(pid)) is not None and pid != os.getpid():
                self._machine[pid] = parent
                born.append(pid)
        # A child may be listed before its parent.
        while joining := [pid for pid in born if self._machine[pid] in self.parents or self._is_orphan(pid)]:
            born = sorted(set(born).difference(joining))
            for pid in joining:
                if pid not in self.parents and (process := self._track(pid, counts_from_birth=bool(known))):
                    process.is_orphan = self._is_orphan(pid)
                    self._join(process, self.tracked.get(self._machine[pid]) or self._worker_of_orphan(process))
                elif pid not in self.parents and (fields := procfs.stat(f"/proc/{pid}")):
                    # It has ended before it was first seen.
                    origin = self.tracked.get(self._machine[pid])
                    self._note_exit(pid, fields[procfs.NAME], procfs.age_s(fields[procfs.STARTED]), origin)

    def adopt(self, pid: int) -> bool:
        """Whether this is a live process of the run, even one that is newer than this tick.

        One that does not descend from the run, as under srun, counts only if it has inherited this monitor's variable.
        """
        if pid in self.parents or not (0 < pid <= _HIGHEST_PID and psutil.pid_exists(pid)):
            return pid in self.parents
        self._last_pid = ""
        self.discover()
        if pid in self.parents:
            return True
        monitor = live_environment.initial_environment(pid).get(protocol.MONITOR_VARIABLE)
        if monitor == str(os.getpid()) and (process := self._track(pid)):
            self._join(process, self.tracked.get(process.counters.parent))
        return pid in self.parents

    def trace_to(self, worker: int, pids: Iterable[int], within_s: float) -> None:
        """Assign these orphans to the worker, if their origin is unknown and they are young enough to be its own."""
        for pid in pids:
            process = self.tracked.get(pid)
            is_stray = process and process.in_run and process.origin is None and pid != self.root
            if process and is_stray and self.age_s(pid) <= within_s:
                process.origin = self.tracked.get(worker)
                self.version += 1

    def refresh(self, outsiders: Collection[int] = ()) -> None:
        """Read the counters, and take in new processes. ``outsiders`` are those beyond the run that matter now."""
        for pid in [pid for pid, process in self.tracked.items() if not process.in_run and pid not in outsiders]:
            del self.tracked[pid]
        readings = {pid: read_counters(each.handle, each.counters) for pid, each in self.tracked.items()}
        for pid in [pid for pid, reading in readings.items() if reading is None]:
            self._drop(pid)
        for pid, process in self.tracked.items():
            reading = readings[pid]
            if reading is process.counters or reading is None:
                process.usage = _IDLE
                continue
            process.usage = reading.since(process.counters, process.bequeathed_s)
            if reading.name != process.counters.name or (process.command is not None and self.age_s(pid) < _YOUNG_S):
                # It may have called exec.
                process.command = None
            if reading.reaped_faults != process.counters.reaped_faults:
                process.bequeathed_s = 0.0
            process.counters = reading
            if process.in_run:
                self.parents[pid] = reading.parent
        self.discover()
        for pid in outsiders:
            self._track(pid)

    def prune(self) -> None:
        """Note which processes have come and gone between ticks, and leave the counters for the next tick."""
        for pid in [pid for pid, each in self.tracked.items() if read_counters(each.handle, each.counters) is None]:
            self._drop(pid)
        self.discover()

    def usage(self, pids: Iterable[int]) -> Usage:
        busy = [p.usage for pid in pids if (p := self.tracked.get(pid)) and p.usage is not _IDLE]
        if len(busy) < 2:
            return busy[0] if busy else _IDLE
        return Usage._make(map(sum, zip(*busy, strict=True)))

    def families(self, heads: Collection[int]) -> dict[int, list[int]]:
        """Each head with the processes that descend from it and from no nearer head. A head need not be alive."""
        families: dict[int, list[int]] = {head: [] for head in heads}
        for pid in self.parents:
            ancestor: Ancestor | None = self.tracked[pid]
            while ancestor and ancestor.pid not in families:
                ancestor = ancestor.origin
            head = ancestor.pid if ancestor else self.root
            if head in families:
                families[head].append(pid)
        return families

    def outliving(self, worker: int, test: str | None, spans: Sequence[tuple[float, float]]) -> set[int]:
        """The daemons that the worker's earlier tests detached. Others may use them, so they are not ended with it.

        The rest of its family goes with it: all that the current test, a shared fixture or its start-up began, and
        every plain child. ``spans`` are the times at which those three ran.
        """
        head = self._living_or_dead(worker)
        session = _session(worker) or (head.origin and _session(head.origin.pid))

        def is_from_earlier(process: Ancestor | None) -> bool:
            if process is None or process.pid == worker:
                return True
            pid, origin = process.pid, process.origin
            if self.tracked.get(pid) is not process:
                return is_from_earlier(origin)
            named, _, phase = starter(pid).rpartition(" ")
            if named == test or phase in ("(call)", "(teardown)"):
                return named != test and is_from_earlier(origin)
            return bool(spans) and not self._is_born_in(pid, spans) and is_from_earlier(origin)

        def is_detached(process: Tracked) -> bool:
            parent = process.origin.pid if process.origin else 0
            is_left = process.is_orphan or (parent != worker and parent not in self.parents)
            return is_left or _session(process.pid) != session

        family = (self.tracked[pid] for pid in self.families({worker})[worker] if pid != worker)
        return {each.pid for each in family if is_detached(each) and is_from_earlier(each)}

    def started_by(
        self, worker: int, test: str | None, spans: Sequence[tuple[float, float]], phase: str = ""
    ) -> set[int]:
        """The processes that the worker's current test started, in that phase if one is given, with their descendants.

        Those of shared fixtures are left out. So is multiprocessing's tracker, which later tests would warn about.
        """

        def is_own(pid: int) -> bool:
            named, _, when = starter(pid).rpartition(" ")
            if named == test and when != "(setup)":
                return when.startswith(f"({phase}")
            is_in_test = when.startswith(f"({phase}") if named == test else self._is_born_in(pid, spans[-1:])
            return is_in_test and named in (test, "") and not self._is_born_in(pid, spans[1:-1])

        family = set(self.families({worker})[worker]) - {worker}
        tops = {pid for pid in family if not ((origin := self.tracked[pid].origin) and origin.pid in family)}
        own = {pid for pid in tops if "resource_tracker" not in " ".join(self.command(pid)) and is_own(pid)}
        return {pid for members in self.families({worker, *tops}).items() if members[0] in own for pid in members[1]}

    def with_descendants(self, pids: Iterable[int], stop_at: Collection[int]) -> set[int]:
        """These processes and their descendants anywhere on the machine, without passing through ``stop_at``."""
        found = fresh = set(pids)
        while fresh := {c for c, parent in self._machine.items() if parent in fresh and c not in stop_at} - found:
            found = found | fresh
        return found

    def _is_born_in(self, pid: int, spans: Sequence[tuple[float, float]]) -> bool:
        # A start time is rounded down to a clock tick.
        born = time.time() - self.age_s(pid)
        return any(began - 1 / procfs.TICKS_PER_S <= born <= ended for began, ended in spans)

    def _is_orphan(self, pid: int) -> bool:
        return self._machine[pid] == self._keeper

    def _worker_of_orphan(self, orphan: Tracked) -> Ancestor | None:
        """Find the worker behind a process whose parent died before we saw it.

        Before an exec, an inherited stack file names the worker, and after one, the environment does.
        """
        for target in procfs.open_files(orphan.pid).values():
            name = os.path.basename(target)
            if name.startswith(protocol.STACKS) and name[len(protocol.STACKS) :].isdecimal():
                return self._living_or_dead(int(name[len(protocol.STACKS) :]))
        worker = live_environment.initial_environment(orphan.pid).get(protocol.WORKER_VARIABLE, "")
        return self._living_or_dead(int(worker)) if worker.isdecimal() else None

    def _living_or_dead(self, pid: int) -> Ancestor:
        """The record of this process, even if it has died, since a worker can come and go between two ticks."""
        return self.tracked.get(pid) or next((each for each in self._just_dead if each.pid == pid), Ancestor(pid=pid))

    def _track(self, pid: int, counts_from_birth: bool = False) -> Tracked | None:
        if pid not in self.tracked:
            try:
                handle = psutil.Process(pid)
            except (psutil.Error, ValueError, OverflowError):
                return None
            counters = read_counters(handle, None)
            if counters is None:
                return None
            usage = Usage(counters.total_cpu_s) if counts_from_birth else _IDLE
            self.tracked[pid] = Tracked(handle, counters, usage=usage, pid=pid)
        return self.tracked[pid]

    def _join(self, process: Tracked, origin: Ancestor | None) -> None:
        process.in_run, process.origin = True, origin
        self.parents[process.pid] = process.counters.parent
        self._exit_codes.follow(process.pid)
        self.version += 1

    def _drop(self, pid: int) -> None:
        process = self.tracked.pop(pid)
        self._just_dead.appendleft(process)
        self._machine.pop(pid, None)
        if parent := self.tracked.get(process.counters.parent):
            parent.bequeathed_s += process.counters.total_cpu_s
        if self.parents.pop(pid, None) is not None:
            self.version += 1
            self._note_exit(pid, process.counters.name, process.counters.age_s() or 0.0, process.origin)

    def _note_exit(self, pid: int, name: str, age_s: float, origin: Ancestor | None) -> None:
        if (code := self._exit_codes.take(pid)) is not None:
            ancestors, now = [], time.time()
            while origin:
                ancestors.append(origin.pid)
                origin = origin.origin
            self.exits.append(Exit(pid, name, code, tuple(ancestors), now - age_s, now))


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except (OSError, OverflowError):
        return None


def starter(pid: int) -> str:
    """The test and phase in which a process was started, if it has inherited pytest's variable for them."""
    found: dict[str, str] = {}
    side_threads.start("environment", lambda: found.update(live_environment.environment(pid)), 1.0)
    return found.get("PYTEST_CURRENT_TEST", "")


def _read_command(process: Tracked) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        process.command = tuple(process.handle.cmdline())


def _parent_of(pid: int) -> int | None:
    if sys.platform == "linux":
        fields = procfs.stat(f"/proc/{pid}")
        return int(fields[procfs.PARENT]) if fields else None
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None
