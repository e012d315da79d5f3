"""What is known about a worker, and the text that says it.

It ends up in public CI logs, so it holds no locals, no arguments, and no environment but a few GPU variables.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gputop_tests.diagnosis import causes
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.words import stacks
from gputop_tests.diagnosis.words.phrases import wait_name
from gputop_tests.diagnosis.words.telling import Explanation
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model.render import stack_text
from gputop_tests.model.stacks import Frame, StackGroup, ThreadStack
from gputop_tests.model.text import duration, one_line, plain, size

OUTPUT_LINES = 30
# Stands for the thread of an asyncio task, which has none.
_NO_THREAD = -(2**31)


@dataclass(frozen=True)
class Evidence:
    told: Explanation = field(default_factory=Explanation)
    place: Frame | None = None
    groups: tuple[StackGroup, ...] = ()
    # What could not be read, and why.
    notes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    changes: tuple[str, ...] = ()
    hook_output: str = ""

    def with_facts(self, facts: Iterable[str]) -> Evidence:
        return replace(self, told=replace(self.told, facts=(*facts, *self.told.facts)))


def already_seen(watch: Watch, now: float) -> Evidence:
    """The stacks that have been read already, without touching the worker."""
    seen, pid = watch.seen, watch.info.pid
    found = {each.pid: each.stacks for each in seen.case.family_processes} if seen.case else {}
    notes: tuple[str, ...] = ()
    if not found.get(pid) and seen.stacks and seen.stacks_test is watch.tests.running:
        found[pid], notes = seen.stacks, (f"The stack is from {duration(now - seen.stacks_at)} earlier.",)
    if seen.case:
        return Evidence(groups=grouped(seen.case, found), notes=notes)
    return Evidence(groups=stacks.group(found.get(pid, ()), {pid: watch.name}, {}, watch.lead_tid), notes=notes)


def grouped(case: Case, found: Mapping[int, Sequence[ThreadStack]] | None = None) -> tuple[StackGroup, ...]:
    """Group the stacks in ``found``, or else those of the case's own scene."""
    found = found or {each.pid: each.stacks for each in case.family_processes}
    processes = [process for pid, process in case.scene.processes.items() if pid in found]
    owners = {process.pid: process.name for process in processes} | {case.pid: case.worker}
    waits = {thread.tid: wait_name(thread.wait.call) for process in processes for thread in process.threads}
    every = [stack for each in found.values() for stack in each]
    # A process whose stack cannot be read still shows, with its wait and any native frames that the look has.
    unread = (each.pid for each in processes if not found[each.pid])
    every += [ThreadStack(pid, pid, "", case.native_frames.get(pid, ())) for pid in unread]
    every += [ThreadStack(case.pid, _NO_THREAD, f"task '{each.name}'", each.frames) for each in case.clues.tasks]
    return stacks.group(every, owners, waits | {_NO_THREAD: "awaiting"}, case.tid, causes.involved(case))


def merged(own: Evidence, ranks: Sequence[Evidence]) -> Evidence:
    """One rank's evidence with the stacks of all. Identical stacks are merged, and each test's thread comes first."""
    if len(ranks) < 2:
        return own
    leads = [each.groups[0] for each in ranks if each.groups]
    groups = stacks.merge((*leads, *(group for each in ranks for group in each.groups[1:])))
    return replace(own, groups=groups, notes=tuple(note for each in ranks for note in each.notes))


def render(run: Run, watch: Watch, title: str, evidence: Evidence) -> str:
    info, told, running = watch.info, evidence.told, watch.tests.running
    about = [f"worker  {watch.name} (pid {info.pid})", f"phase   {info.phase}"]
    if test := watch.test:
        about.append(f"test    {test}")
    if running:
        usual = "" if running.usual_s is None else f", usually {duration(running.usual_s)}"
        about.append(f"time    {duration(watch.in_test_s(run.now()))} in this test{usual}")
    earlier = [f"{each.outcome:8}{duration(each.duration_s):>8}  {each.test}" for each in watch.tests.earlier]
    sections = {
        "Who waits for whom": told.chain,
        "Facts": told.facts,
        "Changed since this test last passed": evidence.changes,
        "Stacks, innermost first": stack_text(evidence.groups).splitlines(),
        "Not read": [*dict.fromkeys(evidence.notes), *filter(None, [run.sources.kernel_log.unavailable])],
        "Last output": last_lines(run.last_output_of(watch)),
        f"Tests that this worker ran before (the last {len(earlier)} of {watch.tests.finished})": earlier,
        "GPU history, oldest first": _gpu_history(run, watch),
        "Kernel log": [message.summary for message in run.journal.state.kernel][-10:],
        "GPU variables": [f"{name}={value}" for name, value in evidence.variables.items()],
        "Hook output": evidence.hook_output.splitlines(),
    }
    opening = [f"gputop-tests: {title}", "", told.summary, *filter(None, [told.remedy]), "", *about]
    parts = ["\n".join(one_line(line, 2000) for line in opening)]
    for heading, lines in sections.items():
        if lines:
            parts.append("\n".join([heading, *(f"  {one_line(line, 500)}".rstrip() for line in lines)]))
    return run.journal.secrets.mask("\n\n".join(parts) + "\n")


def last_lines(output: str) -> list[str]:
    return plain(output.replace("\r\n", "\n").replace("\r", "\n")).strip("\n").splitlines()[-OUTPUT_LINES:]


def _gpu_history(run: Run, watch: Watch) -> list[str]:
    lines = []
    history = list(run.gpu_history)
    for use in watch.readings.gpus[:8]:
        readings = [gpu for _, gpus in history for gpu in gpus if gpu.index == use.gpu.index] or [use.gpu]
        span = duration(history[-1][0] - history[0][0]) if history else "0 s"
        memory = "" if use.gpu.vram_used is None else f", {size(use.gpu.vram_used)} in use"
        lines.append(f"GPU {use.gpu.index} ({use.gpu.name}){memory}, over the last {span}:")
        for label, values in (("load %", [g.busy_pct for g in readings]), ("watts ", [g.power_w for g in readings])):
            lines.append(f"  {label} {' '.join('?' if value is None else f'{value:.0f}' for value in values)}")
    return lines
