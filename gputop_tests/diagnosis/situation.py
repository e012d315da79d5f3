"""A case, plus what every rule needs to know about it: who waits for whom, and what each thread is doing."""

from __future__ import annotations

from dataclasses import replace

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.progress import effort
from gputop_tests.diagnosis.progress.effort import Effort
from gputop_tests.diagnosis.waits import WaitGraph
from gputop_tests.model.processes import Call, Thread, Wait


class Situation:
    def __init__(self, case: Case, account: effort.Account | None = None) -> None:
        self.account = account or effort.account(case)
        self.case = _with_device_waits(case, self.account)
        self.graph = WaitGraph(self.case)
        lead = self.graph.lead
        assert lead is not None
        self.lead = lead
        self.chain = self.graph.follow(lead)
        self.now_s = case.scene.at_s
        # Every thread that could end the test's wait, those that it is known to wait for first.
        self.threads = (*self.chain.awaited, *self.chain.background)
        self.family = [each for each in self.case.scene.threads.values() if each.pid in case.family]

    def spins(self, thread: Thread) -> bool:
        return self.account.efforts.get(thread.tid) is Effort.SPIN

    def was_just_woken(self, thread: Thread) -> bool:
        return self.now_s in self.case.trail(thread).woken_at

    def has_timer(self, thread: Thread) -> bool:
        """Whether the thread is in a timed wait that it has not made before, and that ends before the patience does."""
        case, trail = self.case, self.case.trail(thread)
        if trail.looping or not thread.wait.timed or self.graph.gil_holder(thread) or self._only_beats(thread):
            return False
        if trail.expires_s is None:
            return thread.wait.call is Call.SLEEP
        return trail.expires_s - self.now_s + case.quiet_s <= case.patience_s

    def wakes(self, thread: Thread) -> bool:
        """Whether the thread keeps running or waking, for a reason that is not known to be harmless."""
        case, trail = self.case, self.case.trail(thread)
        if thread.wait.call is Call.DEVICE or self.graph.gil_holder(thread) or self._only_beats(thread):
            return False
        if self.graph.role(thread) in (Role.LIVENESS_POLL, Role.TRANSPORT, Role.COLLECTS_OUTPUT):
            return False
        is_due = trail.expires_s is None or trail.expires_s - self.now_s <= case.patience_s
        if thread.wait.call is Call.RUNNING or (trail.looping and thread.wait.timed is not False and is_due):
            return True
        return len(trail.woken_at) > 1 and self.now_s - trail.woken_at[-1] < case.hang_after_s

    def just_moved(self, thread: Thread) -> bool:
        """Whether an uncatalogued thread has moved or appeared lately. Even once may be the start of something."""
        still_since_s, watched_since_s = self.case.trail(thread).still_since_s, self.case.trail(self.lead).first_seen_s
        is_known = thread.wait.call is Call.DEVICE or self.graph.role(thread) or self.graph.gil_holder(thread)
        recent = still_since_s > max(watched_since_s, self.now_s - self.case.hang_after_s / 2)
        return recent and not is_known and not self._only_beats(thread)

    def _only_beats(self, thread: Thread) -> bool:
        """Whether the thread's loop only sleeps and logs. A sleep in the test's own thread is always a poll."""
        stack = self.graph.stack(thread)
        return stack is not None and stack.only_beats and not (thread is self.lead and thread.wait.call is Call.SLEEP)


def _with_device_waits(case: Case, account: effort.Account) -> Case:
    """The case, with each thread that spins in a device wait marked as blocked in it."""
    waiting = {tid for tid, each in account.efforts.items() if each is Effort.DEVICE_WAIT}
    processes = dict(case.scene.processes)
    for pid in {case.scene.threads[tid].pid for tid in waiting}:
        threads = (
            replace(each, wait=Wait(Call.DEVICE)) if each.tid in waiting else each for each in processes[pid].threads
        )
        processes[pid] = replace(processes[pid], threads=tuple(threads))
    return replace(case, scene=replace(case.scene, processes=processes)) if waiting else case
