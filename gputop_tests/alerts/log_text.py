"""Events as paragraphs for a log: a first line that says what happened, then indented detail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile

from gputop_tests.alerts import wording
from gputop_tests.diagnosis.catalogue import SYSTEM_LIBRARIES
from gputop_tests.diagnosis.roles import matches
from gputop_tests.model import events as ev
from gputop_tests.model.render import frame_lines, group_title
from gputop_tests.model.stacks import Frame, StackGroup, is_event_loop, is_plumbing, starts_child
from gputop_tests.model.state import Incident, RunState, Worker
from gputop_tests.model.text import duration, location, one_line, plain, plural

MAX_GROUPS, MAX_FRAMES, MAX_FACTS, MAX_OUTPUT_LINES = 3, 10, 12, 12
# An alert in a job's log must fit a screen.
MAX_ALERT_FACTS, MAX_ALERT_OUTPUT_LINES, MAX_NATIVE_CALLS = 4, 4, 6
MAX_STATUS_TESTS, MAX_LISTED_INCIDENTS = 3, 30
# The warnings that change what the run's results are worth, and so are named again at its end.
_GRAVE = (
    "gpu-context-lost",
    "gpu-dead",
    "gpu-worker-dropped",
    "gpu-repeated-hang",
    "gpu-leftover",
    "not-run",
    "teardown-cut-short",
)


def incident_lines(event: wording.IncidentEvent | ev.Dump, usual: str = "") -> Iterator[str]:
    """The lines that describe an event, apart from its title and its evidence file."""
    yield one_line(event.summary, 2000) if isinstance(event, ev.Dump) else wording.summary(event)
    if isinstance(event, ev.Verdict) and event.remedy:
        yield _field("To do", event.remedy)
    if event.place:
        yield _field("At", f"{location(event.place)} in {event.place.function}")
    if usual:
        yield _field("Time", usual)
    if isinstance(event, ev.Verdict | ev.Dump):
        yield from _list("Waits", event.chain)
        yield from _list("Facts", event.facts)
        yield from brief_stacks(event.stacks)
    elif isinstance(event, ev.Crash):
        yield from _last_output(event.output, MAX_OUTPUT_LINES)


def alert_lines(event: wording.Told, stacks: Sequence[StackGroup], usual: str, output: str) -> Iterator[str]:
    """What a reader of the job's log needs of an event, each thing once. The rest is in its evidence file."""
    yield wording.summary(event)
    if isinstance(event, ev.Verdict):
        yield from _list("To do", [event.remedy] if event.remedy else [])
        grounds = event.telling.grounds if event.telling else ()
        yield from _list("Also", [fact for fact in event.facts if fact not in grounds][:MAX_ALERT_FACTS])
    if usual and not isinstance(event, ev.Slow):
        yield _field("Time", usual)
    if event.place and not stacks:
        yield _field("At", f"{location(event.place)} in {event.place.function}")
    yield from brief_stacks(stacks)
    if isinstance(event, ev.Crash):
        yield from _last_output(event.output, MAX_OUTPUT_LINES)
    elif any(line.strip() not in event.summary for line in plain(output).splitlines()):
        yield from _last_output(output, MAX_ALERT_OUTPUT_LINES)


def brief_stacks(groups: Sequence[StackGroup]) -> list[str]:
    """The test's stack, and those of the threads that it waits for or that are in the user's code."""
    lines = []
    for number, group in enumerate(_that_matter(groups)):
        frames = _brief(group.frames, MAX_FRAMES // 2 + 1 if number else MAX_FRAMES)
        lines += [f"{group_title(group)}{' (innermost call first)' * (not number)}", *frame_lines(frames)]
    return lines


def native_calls(groups: Sequence[StackGroup]) -> str:
    """The innermost named native calls, on one line; empty if there are none."""
    for group in reversed(_that_matter(groups)):
        named = [each for each in _without_system_calls(group.frames) if each.native and not each.folded]
        named = [each for each in named if not each.function.startswith(("pybind11::", "nanobind::"))]
        if not all(map(_is_system, named)):
            calls = " < ".join(one_line(each.function, 80) for each in named[:MAX_NATIVE_CALLS])
            return f"{group_title(group)}, in {calls}"
    return ""


def status_line(state: RunState, silent_s: float) -> str:
    age = f"{duration(max(state.now - state.start.time, 0))} in" if state.start else ""
    parts = [wording.NO_OUTPUT.format(time=duration(silent_s)), wording.progress(state) or age]
    busy = sorted(filter(_is_busy, state.workers.values()), key=lambda each: (not each.incident, -_age_s(each, state)))
    parts += (_activity(worker, state) for worker in busy[:MAX_STATUS_TESTS])
    if len(busy) > MAX_STATUS_TESTS:
        parts.append(f"{len(busy) - MAX_STATUS_TESTS} more running")
    loads = [gpu.busy_pct for gpu in state.gpus if gpu.busy_pct is not None]
    if loads:
        spread = "-".join(map(str, sorted({min(loads), max(loads)})))
        parts.append(f"{'GPU' if len(loads) == 1 else plural(len(loads), 'GPU')} at {spread}%")
    return "; ".join(filter(None, parts))


def overview(state: RunState) -> str:
    """How the run ended, how long it took and how far it got."""
    took = f" after {duration(max(state.now - state.start.time, 0))}" if state.start else ""
    if state.cancel:
        ending = f"cancelled by {wording.signal_name(state.cancel.signal)}{took}"
    elif state.end is None:
        ending = f"last seen running{took}"
    elif state.end.exit_code is None:
        ending = f"ended{took}"
    else:
        ending = f"exit code {state.end.exit_code}{took}"
    return "; ".join(filter(None, [ending, wording.progress(state)]))


def closing_lines(state: RunState, is_told: bool) -> list[str]:
    """The summary at the end of a run. It is empty if nothing went wrong.

    ``is_told`` says that the log has an alert for each incident already, so its cause is not given again.
    """
    incidents = list(state.incidents)
    warnings = list({each.kind: each for each in state.notices if each.kind in _GRAVE}.values())
    if not (incidents or state.cancel or warnings):
        return []
    lines = ["; ".join(filter(None, [wording.tally(incidents), overview(state)]))]
    for incident in worst(incidents, MAX_LISTED_INCIDENTS):
        event = incident.event
        lines.append(f"{wording.title(event)} - {wording.fate(incident)}")
        if incident.outcome != "cleared" and not is_told:
            lines.append(f"  {wording.summary(event)}")
            if path := wording.evidence_path(event.evidence, state):
                lines.append(f"  Evidence: {path}")
    if len(incidents) > MAX_LISTED_INCIDENTS:
        lines.append(f"... and {len(incidents) - MAX_LISTED_INCIDENTS} more")
    cut_short = [each.dump for each in state.workers.values() if each.dump and each.dump.reason == "cancel"]
    for dump in cut_short[:MAX_LISTED_INCIDENTS]:
        lines.append(wording.CUT_SHORT.format(worker=one_line(dump.worker, 60), subject=wording.subject(dump)))
    return lines + [f"Warning: {one_line(each.summary, 200 if is_told else 2000)}" for each in warnings]


def worst(incidents: Sequence[Incident], count: int) -> list[Incident]:
    """Up to ``count`` incidents in order of time, except that those which cleared go last."""
    return sorted(incidents, key=lambda incident: incident.outcome == "cleared")[:count]


def _field(name: str, text: str) -> str:
    return f"{name + ':' if name else '':7}{one_line(text, 600)}"


def _list(name: str, items: Sequence[str]) -> Iterator[str]:
    for index, item in enumerate(items[:MAX_FACTS]):
        yield _field("" if index else name, item)
    if len(items) > MAX_FACTS:
        yield _field("", f"... and {len(items) - MAX_FACTS} more")


def _last_output(output: str, count: int) -> list[str]:
    lines = [line for line in plain(output[-20_000:].replace("\r", "\n")).split("\n") if line.strip()][-count:]
    return ["Last output:", *(f"  | {one_line(line, 300)}" for line in lines)] if lines else []


def _that_matter(groups: Sequence[StackGroup]) -> list[StackGroup]:
    others = [each for each in groups[1:] if each.frames and (each.involved or _in_own_code(each))]
    # Where the test's own code runs in its ranks, the first stack is only that of their launcher.
    is_launcher = any(each.ranks for each in others) and not (groups[0].ranks or _in_own_code(groups[0]))
    return (others if is_launcher else [*groups[:1], *others])[:MAX_GROUPS]


def _in_own_code(group: StackGroup) -> bool:
    """A forked child also has its parent's frames, which do not count."""
    return any(frame.own for frame in takewhile(lambda frame: not starts_child(frame), group.frames))


def _is_system(frame: Frame) -> bool:
    """Whether the frame is in the C library, or in one of Python's own C modules."""
    return frame.native and matches(frame.file, (*SYSTEM_LIBRARIES, "*module.c", "*module.c.h", "semaphore.c"))


def _only_waits(frame: Frame) -> bool:
    return is_plumbing(frame.file) or is_event_loop(frame.file) or frame.file == "subprocess.py"


def _without_system_calls(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Drop the system's frames from the top of a stack, but for one that native code or the user's has called."""
    rest = list(dropwhile(_is_system, frames))
    called = frames[: len(frames) - len(rest)][-1:]
    is_telling = called and not called[0].folded and (not rest or rest[0].native or rest[0].own)
    return [*called, *rest] if is_telling else rest


def _brief(frames: Sequence[Frame], most: int) -> tuple[Frame, ...]:
    """Shorten a stack to its innermost frames and the user's own, however deep a framework buries them."""
    frames = _without_system_calls(frames)
    # Of the standard ways to wait, only the function that was called says anything.
    frames = frames[max(len(list(takewhile(_only_waits, frames))) - 1, 0) :]
    own = [index for index, frame in enumerate(frames) if frame.own]
    # The outermost of the user's frames is the test itself. What it called names the library call that it is in.
    frames = frames[: own[-1] + 1] if own else frames
    kept = {*own[: most // 2 - 1], *own[-1:], *(index - 1 for index in own[:1] if index)}
    kept |= set(range(min(most - len(kept), len(frames))))
    brief: list[Frame] = []
    previous = -1
    for index in (*sorted(kept), len(frames)):
        gap = frames[previous + 1 : index]
        brief += gap if len(gap) < 2 else [Frame(f"... {len(gap)} more frames", folded=len(gap))]
        brief += frames[index : index + 1]
        previous = index
    return tuple(brief)


def _is_busy(worker: Worker) -> bool:
    if worker.ended or (worker.start.coordinator and not worker.incident):
        return False
    return bool(worker.running or (worker.sample and worker.sample.status != "idle"))


def _age_s(worker: Worker, state: RunState) -> float:
    # After an attach, the sample may know of a start that came before the first event.
    sample, running = worker.sample, worker.running
    sampled_s = sample.in_test_s if sample and (not running or sample.test == running.test) else 0.0
    return max(sampled_s, state.now - running.time if running else 0.0)


def _activity(worker: Worker, state: RunState) -> str:
    sample, running = worker.sample, worker.running
    doing = running.test if running else sample and (sample.test or (sample.phase != "call" and sample.phase))
    age_s = _age_s(worker, state)
    notes = [duration(age_s)] if age_s else []
    if running and running.usual_s is not None:
        notes.append(f"usually {duration(running.usual_s)}")
    if sample and sample.status == "working":
        notes.append(f"working, CPU {sample.cpu_pct:.0f}%")
    elif sample and sample.status in ("waiting", "suspect", "hang"):
        notes += filter(None, [sample.status.upper() if sample.status != "waiting" else "", one_line(sample.wait, 40)])
        notes.append(f"quiet for {duration(sample.quiet_s)}")
    elif sample:
        notes.append(one_line(sample.status, 20))
    words = (one_line(worker.start.worker, 60), one_line(doing or "", 160), f"({', '.join(notes)})" if notes else "")
    return " ".join(filter(None, words))
