"""Why a worker is stuck: the verdict and its facts on one side, the stacks on the other."""

from __future__ import annotations

from collections.abc import Sequence

from gputop_tests.diagnosis.ranks import culprits
from gputop_tests.diagnosis.words.jobs import positions, shortened
from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState, Worker
from gputop_tests.model.text import duration, plural
from gputop_tests.widgets.canvas import Document
from gputop_tests.widgets.charts import bar
from gputop_tests.widgets.history.run_story import WorkerHistory
from gputop_tests.widgets.jobs import Part, parts_in
from gputop_tests.widgets.labels import (
    STATUSES,
    Badge,
    evidence_path,
    label_of,
    place_of,
    status_of,
    test_of,
    time_in_test_s,
    time_left,
    verdict_of,
    why_working,
)
from gputop_tests.widgets.lines import Line, as_text, clean, fit, folded, paragraph
from gputop_tests.widgets.stacks import frame_lines, group_lines, why_no_stack
from gputop_tests.widgets.verdict_text import as_of_now
from gputop_tests.widgets.view import View


def section(title: str, lines: list[Line], note: str = "") -> list[Line]:
    return [[], [(title.upper(), "bold faint"), (f"  {note}", "faint")], *lines] if lines else []


def title_lines(badge: Badge, about: str, test: str | None, width: int) -> list[Line]:
    title = [(f"{badge.glyph} {badge.word}", f"bold {badge.style}"), (f"  {clean(about)}", "muted")]
    return [title, *(folded([(clean(test), "bold")], width) if test else []), []]


def explained_lines(explained: ev.Verdict | ev.Dump, state: RunState, width: int, facts_note: str = "") -> list[Line]:
    badge = label_of(explained)
    parts = parts_in(explained) if isinstance(explained, ev.Verdict) else []
    about = [explained.kind] if isinstance(explained, ev.Verdict) else []
    about += [f"{len(parts)} ranks"] if parts else [explained.worker, f"pid {explained.pid}"]
    about.append(explained.phase)
    lines = title_lines(badge, " · ".join(about), explained.test, width) + paragraph(explained.summary, width)
    # A job's chain starts with where its ranks are, which has a section of its own.
    links = explained.chain[len(culprits.alike([part.rank for part in parts])) :]
    chain = [
        row
        for depth, link in enumerate(links)
        for row in paragraph(link, width, "", (f"{'  ' * min(depth - 1, 6)}╰─▶ " if depth else "● ", badge.style))
    ]
    remedy = explained.remedy if isinstance(explained, ev.Verdict) else None
    lines += section("Ranks", _rank_lines(parts, width)) + _fact_lines(explained.facts, width, badge.style, facts_note)
    lines += section("Who waits for whom", chain, f"on {clean(explained.worker, 16)}" if parts else "")
    return lines + section("What to do", paragraph(remedy, width, "good") if remedy else [])


def _fact_lines(facts: Sequence[str], width: int, colour: str, note: str = "") -> list[Line]:
    return section("Facts", [row for fact in facts for row in paragraph(fact, width, "", ("• ", colour))], note)


def _rank_lines(parts: list[Part], width: int) -> list[Line]:
    """Say where each rank is, with the culprit first. Ranks in the same position share a line."""
    lines: list[Line] = []
    for is_held_up in (False, True):
        alike = [part for part in parts if part.is_held_up is is_held_up]
        for position in positions(shortened((part.rank for part in alike), parts[0].verdict.test)) if alike else ():
            badge = alike[0].badge
            lead = (f"{badge.glyph} {badge.word:8}", badge.style if is_held_up else f"bold {badge.style}")
            lines += paragraph(position, width, "", lead)
    return lines


def evidence_lines(name: str | None, state: RunState, width: int) -> list[Line]:
    return section("Evidence saved", folded([(evidence_path(name, state), "accent")], width) if name else [])


def profile_lines(past: WorkerHistory, state: RunState, width: int) -> list[Line]:
    total_s = sum(past.profile.values())
    lines: list[Line] = []
    for (frame, inner), seconds in sorted(past.profile.items(), key=lambda item: -item[1])[:6]:
        where = [(clean(frame.function, 40), ""), (f" > {clean(inner, 30)}" if inner else "", "muted")]
        place = (f"  {place_of(frame, state).rpartition('/')[2]}", "faint")
        lines.append([*bar(seconds / total_s, 10, "teal"), (f" {seconds / total_s:4.0%} ", "bold"), *where, place])
    note = f"{plural(past.profile_samples, 'sample')} over {duration(total_s)}"
    return section("Where the time went", [fit(line, width) for line in lines], note)


def _dump_of(worker: Worker) -> ev.Dump | None:
    """The worker's dump, unless that is of another test or older than its verdict."""
    dump, verdict = worker.dump, verdict_of(worker)
    if dump is None or (verdict and dump.time < verdict.time):
        return None
    return dump if worker.ended or test_of(worker) in (None, dump.test) else None


def _last_verdict(worker: Worker, state: RunState) -> ev.Verdict | None:
    """The worker's open verdict or, if it has ended, its last one that did not clear."""
    if not worker.ended:
        return verdict_of(worker)
    events = (incident.event for incident in reversed(state.incidents) if incident.outcome != "cleared")
    verdicts = (each for each in events if isinstance(each, ev.Verdict))
    return next((each for each in verdicts if worker.start.pid in (each.pid, *(r.pid for r in each.ranks))), None)


def explanation(view: View, width: int) -> list[Line]:
    state, worker = view.state, view.subject
    if worker is None:
        return [[("No worker is selected.", "faint")]]
    dump, verdict = _dump_of(worker), _last_verdict(worker, state)
    note = ""
    if verdict and worker.incident:
        verdict, age_s = as_of_now(verdict, state), state.now - verdict.time
        note = f"read {duration(age_s)} ago" if age_s >= 5 else ""
    explained = verdict or dump
    lines = explained_lines(explained, state, width, note) if explained else _no_verdict(view, worker, width)
    if left := time_left(worker):
        lines[0] = [*lines[0], (f" · {left}", "bold warn")]
    if step := view.ending_step(worker.start.worker):
        lines[1:1] = paragraph(step, width, "bold warn")
    past = view.history.workers[view.selected or ""]
    if past.profile_test == (explained.test if explained else test_of(worker)):
        lines += profile_lines(past, state, width)
    return lines + evidence_lines((dump and dump.evidence) or (verdict and verdict.evidence) or None, state, width)


def _no_verdict(view: View, worker: Worker, width: int) -> list[Line]:
    badge, sample, test = STATUSES[status_of(worker)], worker.sample, test_of(worker)
    about = f"{worker.start.worker} · pid {worker.start.pid}"
    facts = []
    if (age_s := time_in_test_s(worker, view.state.now)) is not None:
        usual_s = worker.running and worker.running.usual_s
        usually = f"; it usually takes {duration(usual_s)}" if usual_s else ""
        facts.append(f"In this test for {duration(age_s)}{usually}")
    if sample and not worker.ended:
        limit = f"judged at {duration(sample.hang_after_s)}" if sample.hang_after_s else "exempt from verdicts"
        facts += [f"Quiet for {duration(sample.quiet_s)}; {limit}", f"Using {sample.cpu_pct:.0f}% of a core"]
        facts += [f"Blocked in {sample.wait}"] if sample.wait else []
    text = (why_working(worker) or "There is no verdict.") + " Press d for every thread's native stack." * view.can_dump
    return title_lines(badge, about, test, width) + paragraph(text, width) + _fact_lines(facts, width, "accent")


def stack_lines(view: View, width: int) -> list[Line]:
    state, worker = view.state, view.subject
    if worker is None:
        return []
    dump, verdict = _dump_of(worker), _last_verdict(worker, state)
    colour = label_of(verdict).style if verdict else "accent"
    if groups := (dump and dump.stacks) or (verdict and verdict.stacks):
        return group_lines(groups, state, width, colour)
    if worker.stack and worker.stack.frames and worker.stack.test == test_of(worker):
        return frame_lines(worker.stack.frames, state, width, colour)
    return paragraph(why_no_stack(state), width, "faint")


def diagnosis_text(view: View) -> str:
    return as_text(explanation(view, 160) + section("Stacks", stack_lines(view, 400)))


def _stack_age(view: View) -> Line:
    worker = view.subject
    if worker and view.dumping == worker.start.worker:
        return [("dumping…", "bold accent")]
    dump = worker and _dump_of(worker)
    return [(f"dumped {duration(max(view.state.now - dump.time, 1))} ago", "faint")] if dump else []


class VerdictPanel(Document):
    """Explains a verdict. When ``alone`` is set there is no room for a second panel, so it shows the stacks too."""

    alone = False

    def content(self, width: int) -> list[Line]:
        view, worker = self.view, self.view.subject
        verdict = worker and verdict_of(worker)
        self.heading = [("Diagnosis", "bold"), (f" {clean(view.selected or '', 16)}", "accent")]
        self.heading += [(f" {part.badge.word}", part.badge.style)] if (part := view.part) else []
        self.frame_style = f"{label_of(verdict).style}/60" if verdict else "line"
        self.corner = _stack_age(view) if self.alone else []
        lines = explanation(view, width)
        if not self.alone:
            return lines
        stacks = section("Stacks", stack_lines(view, width), "innermost first")
        dump = worker and _dump_of(worker)
        if dump and dump.reason == "user":
            # Whoever asked for the stacks should not have to scroll to them.
            saved = [[(f"Saved in {evidence_path(dump.evidence, view.state)}", "muted")]] if dump.evidence else []
            return [*saved, *stacks[1:], [], *lines]
        return lines + stacks


class Stacks(Document):
    def content(self, width: int) -> list[Line]:
        self.heading = [("Stacks", "bold"), (" ", ""), ("innermost first", "faint")]
        self.corner = _stack_age(self.view)
        return stack_lines(self.view, width)
