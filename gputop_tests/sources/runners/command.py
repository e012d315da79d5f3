"""Any command: while no other runner has a worker, the whole process tree is one."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from gputop_tests.sources.runners.base import Job, ProcessTree, Runner, Update

# A runner takes a moment to show itself, at the start and after a kill.
_WAIT_FOR_RUNNERS_S = 1.0


class AnyCommand(Runner):
    def __init__(self) -> None:
        self._job: Job | None = None
        self._alone_since = time.monotonic()

    def poll(self, tree: ProcessTree, claimed: Mapping[int, Job], output: str) -> Iterable[Update]:
        if claimed:
            self._alone_since = time.monotonic()
        elif not self._job and tree.root in tree.parents and time.monotonic() - self._alone_since > _WAIT_FOR_RUNNERS_S:
            self._job = Job("main", tree.root, "command", "The whole command ends.", phase="call", stand_in=True)
            return [self._job]
        return ()

    def forget(self, job: Job) -> None:
        self._job, self._alone_since = None, time.monotonic()
