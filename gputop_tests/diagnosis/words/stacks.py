"""Makes stacks worth reading: the runner's frames folded, and identical stacks shown once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby, takewhile

from gputop_tests.diagnosis.ranks import collectives
from gputop_tests.model.stacks import Frame, StackGroup, ThreadStack

MAX_GROUPS = 64

_RUNNER_FILES = ("_pytest/", "pytest/", "pluggy/", "xdist/", "execnet/", "pytest_", "<string>", "<frozen runpy>")
_INTERPRETER = ("libpython", "python", "libffi", "callproc.c", "_ctypes")
_THREAD_START = ("start_thread", "clone", "__clone", "__libc_start", "_start")


def fold(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    kept = [frame for frame in frames if not _is_plumbing(frame)]
    python = [index for index, frame in enumerate(kept) if not frame.native]
    folded: list[Frame] = []
    # What lies outside the outermost Python frame only started the interpreter.
    for kind, group in groupby(kept[: python[-1] + 1] if python else kept, _run_of):
        run = list(group)
        if kind == "runner" and len(run) > 1:
            # When the runner itself is what waits, its innermost frames are the ones to see.
            shown = 0 if any(frame.own for frame in folded) else 3
            folded += run[:shown]
            if hidden := len(run[shown:]):
                folded.append(Frame(f"... {hidden} pytest frames", folded=hidden))
        elif kind.startswith("nameless"):
            count = f"{len(run)} frames" if len(run) > 1 else "a frame"
            library = run[0].file or "unknown library"
            folded.append(Frame(f"({count} without symbols)", library, native=True, folded=len(run)))
        else:
            folded += run
    return tuple(folded)


def under_python(native: ThreadStack, python: ThreadStack) -> ThreadStack:
    """The Python stack, after the native frames of the call that it is making."""
    inner = takewhile(lambda frame: not frame.file.startswith(_INTERPRETER), native.frames)
    return replace(python, frames=(*inner, *python.frames))


def group(
    stacks: Iterable[ThreadStack],
    owners: Mapping[int, str],
    waits: Mapping[int, str],
    lead: int | None,
    involved: Collection[int] = (),
) -> tuple[StackGroup, ...]:
    """Group identical stacks. The test's thread comes first, then ranks, the ``involved`` threads and the user's code.

    Among equals, rarer stacks lead.
    """
    same: dict[tuple[tuple[Frame, ...], str], list[ThreadStack]] = defaultdict(list)
    folded = cache(fold)
    for stack in stacks:
        same[folded(stack.frames), waits.get(stack.tid or 0, "")].append(stack)

    def order(item: tuple[tuple[tuple[Frame, ...], str], list[ThreadStack]]) -> tuple[int, ...]:
        (frames, _), members = item
        is_lead = any(stack.tid == lead for stack in members)
        in_collective = collectives.call_of(members[0]) is not None
        is_rank = in_collective or (members[0].rank is not None and members[0].tid == members[0].pid)
        is_involved, is_own = any(stack.tid in involved for stack in members), any(frame.own for frame in frames)
        return not is_lead, not is_rank, not (is_rank or is_involved), not is_own, len(members), in_collective

    return merge(
        _alone(stack, owners, frames, wait, stack.tid in involved)
        for (frames, wait), members in sorted(same.items(), key=order)[:MAX_GROUPS]
        for stack in members
    )


def merge(groups: Iterable[StackGroup]) -> tuple[StackGroup, ...]:
    """Join the groups that have the same stack and wait."""
    same: dict[tuple[tuple[Frame, ...], str], list[StackGroup]] = defaultdict(list)
    for each in groups:
        same[each.frames, each.wait].append(each)
    return tuple(
        replace(
            alike[0],
            members=tuple(member for each in alike for member in each.members),
            pids=tuple(dict.fromkeys(pid for each in alike for pid in each.pids)),
            ranks=tuple(sorted({rank for each in alike for rank in each.ranks})),
            threads=tuple(dict.fromkeys(thread for each in alike for thread in each.threads)),
            involved=any(each.involved for each in alike),
        )
        for alike in same.values()
    )


def _alone(
    stack: ThreadStack, owners: Mapping[int, str], frames: tuple[Frame, ...], wait: str, involved: bool
) -> StackGroup:
    owner = owners.get(stack.pid, "process") if stack.rank is None else f"rank {stack.rank}"
    thread, ranks = stack.name or f"thread {stack.tid}", () if stack.rank is None else (stack.rank,)
    return StackGroup((f"{owner} (pid {stack.pid}) {thread}",), frames, wait, (stack.pid,), ranks, (thread,), involved)


def _is_plumbing(frame: Frame) -> bool:
    """The interpreter's own C functions, and what starts every thread."""
    return frame.native and (frame.file.startswith(_INTERPRETER) or frame.function.startswith(_THREAD_START))


def _run_of(frame: Frame) -> str:
    if frame.native:
        return "named" if frame.function else f"nameless in {frame.file}"
    is_runner = frame.file.startswith(_RUNNER_FILES) or frame.file.endswith(("/pytest", "/py.test"))
    return "runner" if not frame.own and (is_runner or "probe/" in frame.file) else "named"
