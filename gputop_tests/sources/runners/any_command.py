"""Any command: while no other runner has a worker, the whole process tree is one.

Only its stuck step is ended, so that whatever runs its steps side by side can go on. A step is the stuck process with
all that cannot do without it: the program of which it is a worker or a rank, and the scripts that run it in the
foreground. In a plain script, that is the whole command.

While the command waits for a container's client it is not judged, since the work goes on where it cannot be seen.
"""

from __future__ import annotations

import signal
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gputop_tests.logformats.command_lines import SHELLS, container_client, is_pytest
from gputop_tests.model.events import Notice
from gputop_tests.probe.launchers import is_launcher
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.runners.base import ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.outside import ancestors, children_by_parent, program, program_and_script
from gputop_tests.sources.runners.outside import family as family_of

_ON_KILL = "The stuck step ends. A plain script, or a program that is stuck itself, ends as a whole."
# A command that keeps starting the same stuck step would never finish.
_MAX_KILLS_OF_A_STEP = 3
# A runner takes a moment to show itself, at the start and after a kill.
_WAIT_FOR_RUNNERS_S = 1.0
# A client that a script runs for less than this is setting something up.
_BRIEF_CLIENT_S = 1.0
_BEHIND_A_CLIENT = (
    "'{}' is only a client: what it runs cannot be seen from here, so no hang in it is found and only --deadline ends "
    "it. To watch tests there, install the monitor inside the container and run it there, as in: "
    "docker exec NAME gputop-tests run -- pytest"
)


class AnyCommand(Runner):
    def __init__(self) -> None:
        self._info: WorkerInfo | None = None
        self._kills: Counter[tuple[str, ...]] = Counter()
        self._notices: list[Notice] = []
        self._alone_since = time.monotonic()
        self._told_of_client = False

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterable[Update]:
        while self._notices:
            yield self._notices.pop()
        if claimed:
            self._alone_since = time.monotonic()
            return
        client, has_pytest = _survey(tree)
        if client and not self._told_of_client and (client == tree.root or tree.age_s(client) > _BRIEF_CLIENT_S):
            self._told_of_client = True
            yield Notice(kind="container", summary=_BEHIND_A_CLIENT.format(container_client(tree.command(client))))
        is_due = tree.root in tree.parents and time.monotonic() - self._alone_since > _WAIT_FOR_RUNNERS_S
        if is_new := is_due and not self._info:
            self._info = WorkerInfo("main", tree.root, "command", _ON_KILL, phase="call", stand_in=True)
        if self._info:
            self._info.exempt = client is not None
            # A pytest that no runner has taken up yet may be in a marked test.
            self._info.markers_unseen = has_pytest
            if is_new:
                yield self._info

    def step_to_end(
        self, info: WorkerInfo, tree: ProcessTree, family: Collection[int], awaited: Sequence[int]
    ) -> Collection[int]:
        if (step := stuck_step(tree, awaited)) is None:
            return ()
        self._kills[tree.command(step)] += 1
        if self._kills[tree.command(step)] > _MAX_KILLS_OF_A_STEP:
            return ()
        names = dict.fromkeys(program_and_script(tree.command(pid)) for pid in family_of(tree, step))
        summary = f"Only the stuck step was ended: pid {step} ({', '.join(list(names)[:4])}). The command goes on."
        self._notices.append(Notice(kind="step-ended", summary=summary))
        return (step,)

    def forget(self, info: WorkerInfo) -> None:
        self._info, self._alone_since = None, time.monotonic()


def _survey(tree: ProcessTree) -> tuple[int | None, bool]:
    """A container client that the command waits for, and whether the command has a pytest."""
    client, has_pytest = None, False
    for pid in tree.parents:
        command = tree.command(pid)
        has_pytest = has_pytest or is_pytest(command)
        if client is None and container_client(command) and _is_awaited(tree, pid):
            client = pid
    return client, has_pytest


def _is_awaited(tree: ProcessTree, client: int) -> bool:
    """Whether the command waits for the client, and has not left it behind to run a service."""

    def is_beside_a_step(job: int) -> bool:
        siblings = children_by_parent(tree)[tree.parents[job]]
        # These only pass the time until a background job ends.
        steps = (each for each in siblings if program(tree, each) not in ("sleep", "tail"))
        return not _is_in_foreground(tree, job) and any(_is_in_foreground(tree, each) for each in steps)

    *jobs, top = client, *ancestors(tree, client)
    return top == tree.root and not any(map(is_beside_a_step, jobs))


def stuck_step(tree: ProcessTree, awaited: Sequence[int]) -> int | None:
    """Return the top process of the step to end, or None if the whole command must end.

    ``awaited`` are the processes that the command waits for, the likeliest cause first.
    """
    children = children_by_parent(tree)

    def waited_for(pid: int) -> list[int]:
        found = [child for child in children.get(pid, ()) if child in awaited]
        # A shell hears of any child's end, but it is the one in the foreground that holds it up.
        return [child for child in found if _is_in_foreground(tree, child)] or found

    def ends(pid: int) -> Iterator[int]:
        line = [pid]
        for each in line:
            line += (below := waited_for(each))
            if not below and each != pid:
                yield each

    steps = [_step_around(tree, pid) for pid in sorted(ends(tree.root), key=awaited.index)]
    # Prefer an inner step. A pool's idle worker points at the whole pool, which ending a step inside it may set free.
    outer = {tree.root, *(pid for step in steps for pid in ancestors(tree, step))}
    return next((step for step in steps if step not in outer), None)


def _step_around(tree: ProcessTree, stuck: int) -> int:
    line = [stuck, *ancestors(tree, stuck)]
    launchers = [index for index, pid in enumerate(line) if is_launcher(tree.command(pid))]
    for pid in line[max(launchers, default=0) : -1]:
        if not (_is_in_foreground(tree, pid) if _is_shell(tree, tree.parents[pid]) else _is_worker(tree, pid)):
            return pid
    return tree.root


def _is_shell(tree: ProcessTree, pid: int) -> bool:
    return program(tree, pid).lstrip("-") in SHELLS


def _is_worker(tree: ProcessTree, pid: int) -> bool:
    """Whether the process is a fork of its parent, or a worker that multiprocessing started afresh."""
    command = tree.command(pid)
    return command == tree.command(tree.parents[pid]) or any("from multiprocessing." in word for word in command)


def _is_in_foreground(tree: ProcessTree, pid: int) -> bool:
    """Whether the parent is a shell that runs the process in the foreground. One started with ``&`` ignores Ctrl-C."""
    shell = tree.parents[pid]
    if not _is_shell(tree, shell) or (_ignores_interrupts(pid) and not _ignores_interrupts(shell)):
        return False
    # If the whole run ignores Ctrl-C, the shell's own wait tells: dash sleeps in sigsuspend only in its `wait`.
    return program(tree, shell) == "zsh" or "sigsuspend" not in procfs.read(f"/proc/{shell}/wchan")


def _ignores_interrupts(pid: int) -> bool:
    return signal.SIGINT in procfs.signal_set(pid, "SigIgn")
