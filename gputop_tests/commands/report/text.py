"""The report as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gputop_tests.alerts import ci, log_text, wording
from gputop_tests.commands.report import phrases
from gputop_tests.commands.report.digest import Digest, Story
from gputop_tests.model import events as ev
from gputop_tests.model.results import name_of
from gputop_tests.model.text import duration, failure_gist, one_line, size

MAX_STORIES, MAX_DUMPS, MAX_TESTS, MAX_GPUS = 30, 16, 10, 16


def render(digest: Digest, choice: Sequence[str] = (), job: Sequence[str] = ()) -> str:
    """The whole report. ``choice`` says which recording of a folder this is, and ``job`` sums up the job's nodes."""
    opening = [
        f"{phrases.headline(digest)[0]}: {phrases.command(digest)}".rstrip(": "),
        phrases.whereabouts(digest),
        log_text.overview(digest.state),
        *digest.flaws,
        *choice,
    ]
    sections = {
        "Incidents": _incidents(digest),
        "Slow tests": _slow(digest),
        "Dumps": _dumps(digest),
        "Time lost": _lost(digest),
        "Tests that never finished": _unfinished(digest),
        "Failed tests": _failures(digest),
        "Warnings": (one_line(notice.summary) for notice in digest.state.notices),
        "Kernel messages": (f"{digest.when(each)}  {one_line(each.summary)}" for each in digest.state.kernel),
        "Slowest tests": _slowest(digest),
        "GPU use by test": _gpu_use(digest),
        "GPUs": _gpus(digest),
    }
    return lay_out([job, opening], sections)


def lay_out(paragraphs: Iterable[Sequence[str]], sections: Mapping[str, Iterable[str]]) -> str:
    """Some paragraphs, and then each section under its title. The empty ones are left out."""
    blocks = ["\n".join(lines) + "\n" for lines in paragraphs if lines]
    for title, lines in sections.items():
        if body := "\n".join(lines):
            blocks.append(f"{title}\n{ci.indented(body, '  ')}")
    # The text is often printed in a CI job, whose log must not take any of it for a command.
    return ci.harmless("\n".join(blocks))


def _incidents(digest: Digest) -> Iterator[str]:
    for story in sorted(digest.stories, key=lambda each: each.incident.outcome == "cleared")[:MAX_STORIES]:
        event = story.incident.event
        yield f"{digest.when(event)}  {wording.title(event)} - {wording.fate(story.incident)}"
        yield from (f"    {line}" for line in _story(digest, story))
        yield ""
    yield from phrases.rest(len(digest.stories), MAX_STORIES)


def _story(digest: Digest, story: Story) -> Iterator[str]:
    event = story.incident.event
    if story.incident.outcome == "cleared":
        yield wording.summary(event)
    else:
        yield from log_text.incident_lines(
            replace(event, stacks=()) if isinstance(event, ev.Verdict) else event, story.usual
        )
        yield from log_text.brief_stacks(story.stacks)
        if story.earlier:
            yield f"The test before it on this worker: {one_line(story.earlier[-1], 300)}"
    yield from _evidence(digest, event.evidence)


def _slow(digest: Digest) -> Iterator[str]:
    for each in digest.state.slow:
        yield f"{digest.when(each)}  {one_line(each.worker, 60)}: {one_line(each.test or '', 300)}"
        yield from (f"    {line}" for line in (one_line(each.summary, 2000), *_evidence(digest, each.evidence)))


def _dumps(digest: Digest) -> Iterator[str]:
    for dump in list(digest.dumps)[-MAX_DUMPS:]:
        who = one_line(dump.worker, 60)
        yield f"{digest.when(dump)}  {who} was in {wording.subject(dump)} {phrases.dump_occasion(dump)}"
        yield from (f"    {line}" for line in (*log_text.incident_lines(dump), *_evidence(digest, dump.evidence)))
        yield ""
    yield from phrases.rest(len(digest.dumps), MAX_DUMPS)


def _evidence(digest: Digest, name: str | None) -> Iterator[str]:
    if name and digest.recording.evidence(name) is not None:
        yield f"Evidence: {one_line(str(Path(digest.name, name)))}"


def _lost(digest: Digest) -> Iterator[str]:
    for each in digest.lost[:MAX_STORIES]:
        yield f"{phrases.precise(each.lost_s):>11}  {one_line(name_of(each.test, each.phase), 300)} ({each.fate})"
    yield from phrases.rest(len(digest.lost), MAX_STORIES)


def _unfinished(digest: Digest) -> Iterator[str]:
    for each in digest.unfinished:
        yield f"{one_line(each.test, 300)} ({one_line(each.worker, 60)}, {duration(each.duration_s)})"


def _failures(digest: Digest) -> Iterator[str]:
    for each in digest.failures[:MAX_TESTS]:
        yield " - ".join(filter(None, [one_line(each.test, 300), one_line(failure_gist(each.detail), 120)]))
    yield from phrases.rest(digest.state.failed_tests, MAX_TESTS)


def _slowest(digest: Digest) -> Iterator[str]:
    for each in digest.slowest[:MAX_TESTS]:
        notes = [] if each.result == "passed" else [one_line(each.result, 20)]
        if each.usual_s is not None:
            notes.append(f"usually {duration(each.usual_s)}")
        if each.use and (gpu_pct := each.use.busy_pct.value) is not None:
            notes.append(f"GPU {phrases.percent(gpu_pct)}")
        remark = f" ({', '.join(notes)})" if notes else ""
        yield f"{phrases.precise(each.duration_s):>11}  {one_line(each.test, 300)}{remark}"


def _gpu_use(digest: Digest) -> Iterator[str]:
    tests = digest.gpu_use
    rows = [(*phrases.use_figures(use), one_line(test, 300)) for test, use in tests[:MAX_TESTS]]
    for row in [("peak VRAM", "mean load", "held", "test"), *rows] if rows else ():
        yield "{:>11}  {:>9}  {:>11}  {}".format(*row)
    yield from phrases.rest(len(tests), MAX_TESTS)
    yield from filter(None, [phrases.unsampled(digest)])


def _gpus(digest: Digest) -> Iterator[str]:
    yield phrases.gpu_idle(digest)
    for record in sorted(digest.gpus, key=lambda each: not each.gpu.fault)[:MAX_GPUS]:
        notes = ["load unknown"]
        if record.busy_pct.value is not None:
            notes = [f"mean load {phrases.percent(record.busy_pct.value)}", f"idle for {duration(record.idle_s)}"]
        if record.peak_vram is not None:
            notes.append(f"peak VRAM {size(record.peak_vram)}")
        if record.gpu.fault:
            notes.append(one_line(record.gpu.fault, 80))
        yield f"GPU {record.gpu.index} {one_line(record.gpu.name, 60)}: {', '.join(notes)}"
    yield from phrases.rest(len(digest.gpus), MAX_GPUS)
