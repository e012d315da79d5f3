"""Everything outside the engine: threads, what can be read, and what can be done to a process.

Apart from this, the engine has only the journal's clock and the runners, so tests can run it in a simulated world.
"""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass

from gputop_tests.diagnosis.policy import pace
from gputop_tests.engine.acting.actions import Signaller
from gputop_tests.engine.target import Target
from gputop_tests.model.settings import Settings
from gputop_tests.sources.gpus import nccl_ras
from gputop_tests.sources.gpus.watcher import GpuWatcher
from gputop_tests.sources.host import blind_spots, limits
from gputop_tests.sources.host.kernel_log import KernelLog
from gputop_tests.sources.proc import counters, side_threads
from gputop_tests.sources.proc.capture import Capture
from gputop_tests.sources.proc.live_environment import environment
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.stacks import pyspy
from gputop_tests.sources.stacks.motion import MotionReader
from gputop_tests.sources.waits.holders import Holders
from gputop_tests.sources.waits.inspector import Inspector, kernel_call, under_debugger


class Sources:
    """What can be read of a run without disturbing it."""

    capture = Capture
    inspector = Inspector
    motion = MotionReader
    is_python = staticmethod(pyspy.is_python)
    python_stacks = staticmethod(pyspy.read_stacks)
    rank = staticmethod(pyspy.read_rank)
    cpu_clock_s = staticmethod(counters.cpu_clock_s)
    under_debugger = staticmethod(under_debugger)
    kernel_call = staticmethod(kernel_call)
    environment = staticmethod(environment)
    open_files = staticmethod(limits.open_files)
    ras_port = staticmethod(nccl_ras.port_of)
    ask_ras = staticmethod(nccl_ras.ask)

    def __init__(self, target: Target, settings: Settings) -> None:
        _allow_many_files()
        self.table = ProcessTable(target.pid, target.keeper)
        self.gpus = GpuWatcher(settings.sysfs, pace.tick_s(settings.hang_after, is_viewed=not settings.headless))
        self.kernel_log = KernelLog()
        self.limits = limits.RunLimits(target.pid)
        self.holders = Holders()
        self._pulses = counters.Pulses(self.table.tracked)
        self.pulse = self._pulses.read
        self.ours = frozenset(filter(None, [os.getpid(), target.keeper]))
        self._is_ours = target.mode == "run"

    def blind_spots(self) -> dict[str, str]:
        """What cannot be seen on this machine, by the kind of warning."""
        found = {
            "architecture": blind_spots.unknown_architecture(),
            "hidden-waits": blind_spots.hidden_waits(),
            "no-ptrace": self._is_ours and blind_spots.unreadable_descendants(),
        }
        return {kind: problem for kind, problem in found.items() if problem}

    def close(self) -> None:
        self.gpus.close()
        self._pulses.close()
        self.kernel_log.close()


@dataclass(frozen=True)
class World:
    sources: Sources
    signaller: Signaller
    # How often the runners are polled, before any slowing.
    poll_s: float
    # Starts some work in the background, and returns something false if it cannot.
    spawn: Callable[[str, Callable[[], None]], object] = side_threads.start

    @classmethod
    def real(cls, target: Target, settings: Settings) -> World:
        sources = Sources(target, settings)
        return cls(sources, Signaller(sources.table), max(0.25, pace.tick_s(settings.hang_after, is_viewed=False) / 4))


def _allow_many_files() -> None:
    """Raise our limit on open files, since each worker costs three.

    The command has started by now, and keeps its own limit.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192 if hard < 0 else min(hard, 8192)), hard))
