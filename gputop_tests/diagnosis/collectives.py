"""Which collective call each rank of a distributed job is in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gputop_tests.diagnosis.catalogue import COLLECTIVES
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
