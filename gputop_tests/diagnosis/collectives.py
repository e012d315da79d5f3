"""Which collective call each rank of a distributed job is in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import COLLECTIVES
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.roles import matches
from gputop_tests.model.processes import Thread
from gputop_tests.model.stacks import ThreadStack


def call_of(stack: ThreadStack) -> str | None:
    return next((frame.function for frame in reversed(stack.frames) if frame.file in COLLECTIVES), None)


def differ(stacks: Iterable[ThreadStack]) -> str | None:
    """Like "7 ranks in all_reduce, rank 2 in recv"; None unless ranks are in different calls."""
    ranks: dict[str, list[ThreadStack]] = defaultdict(list)
    for stack in stacks:
        if call := call_of(stack):
            ranks[call].append(stack)
    if len(ranks) < 2 or len({stack.pid for group in ranks.values() for stack in group}) < 2:
        return None
    by_size = sorted(ranks.items(), key=lambda item: -len(item[1]))
    return ", ".join(f"{_who(group)} in {call}" for call, group in by_size)


def _who(group: list[ThreadStack]) -> str:
    if len(group) > 1:
        return f"{len(group)} ranks"
    return f"the rank with pid {group[0].pid}" if group[0].rank is None else f"rank {group[0].rank}"


def waited_in(case: Case, kind: Kind) -> str:
    """The collective that a rank's test waits in; empty if it is not known to wait in one."""
    stack, thread = case.scene.stacks.get(case.tid), case.scene.threads.get(case.tid)
    if call := stack and call_of(stack):
        return call
    if thread and in_mpi(thread):
        return "an MPI call"
    # NCCL's calls return at once. A rank then waits for the kernel, which runs until the others join it.
    return "a call to its busy GPU" if kind in (Kind.GPU_BUSY, Kind.GPU_PINNED) else ""


def in_mpi(thread: Thread) -> bool:
    libraries = (thread.inner_library, *(thread.motion.caught_in if thread.motion else ()))
    return any(matches(library, ("libmpi*", "libopen-pal*", "mca_*", "MPI.cpython*")) for library in libraries)
