"""Says who holds a GPU's memory, and which test or fixture started each of those processes."""

from __future__ import annotations

import time
from bisect import bisect
from dataclasses import dataclass, field

from gputop_tests.diagnosis.policy.gpu_fallout import is_full
from gputop_tests.diagnosis.words import gpu_fallout as words
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu, GpuUse
from gputop_tests.model.state import RunState
from gputop_tests.model.text import size
from gputop_tests.sources.gpus.readings import APPLE
from gputop_tests.sources.proc.process_table import Ancestor, Tracked, starter
from gputop_tests.sources.runners.base import WorkerInfo

_MOST_GPUS = 4
# A process's start time is rounded down by up to this much.
_CLOCK_TICK_S = 0.01


@dataclass
class _History:
    name: str
    info: WorkerInfo
    # Each test, with its start in Unix time.
    tests: list[tuple[float, str]] = field(default_factory=list)


class GpuHolders:
    """It is a sink, to learn when each worker's tests began."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._gpus = run.sources.gpus
        self._by_pid: dict[int, _History] = {}
        self._by_name: dict[str, _History] = {}
        self._starters: dict[object, str] = {}
        run.journal.sinks.append(self)

    def handle(self, event: ev.Event, state: RunState) -> None:
        if isinstance(event, ev.TestStart) and self._gpus.gpus and event.worker in self._by_name:
            self._by_name[event.worker].tests.append((event.time, event.test))
        elif isinstance(event, ev.WorkerStart):
            history = _History(event.worker, self._run.watches[event.pid].info)
            self._by_pid[event.pid] = self._by_name[event.worker] = history

    def close(self) -> None:
        pass

    def of(self, index: int) -> str:
        table, listed = self._run.table, self._gpus.holders(index)
        # The driver's list can be newer than the table, and our own process must not pass for an outsider.
        table.discover()
        origins = {each.pid: self._origin(each.pid) for each in listed if each.is_visible and each.pid in table.parents}
        unlisted = [
            f"{self._label(pid)}, {self._origin(pid)}"
            for pid in table.parents
            if pid not in origins and any(use.gpu.index == index for use in self._uses(pid))
        ]
        return words.holders(self._gpus.gpus[index], listed, origins, unlisted)

    def after_failure(self, watch: Watch) -> str:
        """For a test that has run out of memory: its own GPUs, or else the fullest."""
        own = {use.gpu.index for use in self._gpus.uses(watch.family)}
        gpus = [gpu for gpu in self._gpus.gpus if gpu.index in own or (gpu.vram_used and (not own or is_full(gpu)))]
        return "\n".join(self._accounts(gpus))

    def beside(self, watch: Watch) -> list[str]:
        """For a stuck test: the full GPUs. It may be waiting for room on one that it has not opened yet."""
        own = {use.gpu.index for use in watch.readings.gpus}
        return self._accounts([gpu for gpu in self._gpus.gpus if is_full(gpu) and (not own or gpu.index in own)])

    def tell_of_leftovers(self) -> None:
        run = self._run
        left = [pid for pid in run.table.parents if pid not in run.watches and pid not in run.dying]
        if not (left and self._gpus.gpus):
            return
        if min(map(run.table.age_s, left)) < 2 * self._gpus.fresh_after_s:
            self._gpus.freshen()
        found = [
            f"{self._label(pid)}, {self._origin(pid)}, "
            + (f"holds {size(use.held_bytes)} on" if use.held_bytes else "has open")
            + f" GPU {use.gpu.index}"
            for pid in left
            for use in self._uses(pid)[:1]
        ]
        if found:
            run.journal.warn("gpu-leftover", words.leftovers(found))

    def _accounts(self, gpus: list[Gpu]) -> list[str]:
        fullest = sorted(gpus, key=lambda gpu: -(gpu.vram_used or 0))[:_MOST_GPUS]
        return [f"{words.memory(gpu)} {self.of(gpu.index)}".strip() for gpu in fullest]

    def _uses(self, pid: int) -> list[GpuUse]:
        # On macOS every process counts as a possible user.
        return [use for use in self._gpus.uses({pid}) if use.gpu.vendor != APPLE]

    def _label(self, pid: int) -> str:
        return f"pid {pid} ({self._run.table.tracked[pid].counters.name})"

    def _origin(self, pid: int) -> str:
        if watch := self._run.watches.get(pid):
            return f"the worker {watch.name}{f', in {watch.test}' if watch.test else ''}"
        # Reading a wedged process's environment takes a second, so it is done once.
        process = self._run.table.tracked[pid].handle
        return self._starters.get(process) or self._starters.setdefault(process, self._starter(pid))

    def _starter(self, pid: int) -> str:
        """Like "started by test_it.py::test_serves". A process belongs to whatever started its oldest ancestor."""
        oldest = self._run.table.tracked[pid]
        ancestor: Ancestor | None = oldest
        while ancestor and ancestor.pid not in self._by_pid:
            oldest, ancestor = ancestor if isinstance(ancestor, Tracked) else oldest, ancestor.origin
        history = self._by_pid.get(ancestor.pid) if ancestor else None
        # pytest's variable is exact, but a process may not have inherited it, and it names no fixture.
        test, _, phase = starter(oldest.pid if oldest.pid in self._run.table.parents else pid).rpartition(" ")
        if history and phase not in ("(call)", "(teardown)"):
            born = time.time() - (oldest.counters.age_s() or self._run.table.age_s(oldest.pid)) + _CLOCK_TICK_S
            for began, ended, fixture in history.info.fixtures:
                if began <= born <= ended + _CLOCK_TICK_S:
                    return f"started by the fixture {fixture}"
            if not test:
                place = bisect(history.tests, (born,))
                test = history.tests[place - 1][1] if place else f"{history.name} before its first test"
        return f"started by {'a fixture of ' * (phase == '(setup)')}{test or 'this run'}"
