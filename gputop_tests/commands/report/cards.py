"""The page's account of each incident and dump: why, where, and the stacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gputop_tests.alerts import wording
from gputop_tests.commands.report import phrases
from gputop_tests.commands.report.digest import Digest, Story
from gputop_tests.commands.report.markup import Content, Html, card_head, folded, listed, tag, terms
from gputop_tests.model import events as ev
from gputop_tests.model.render import group_title
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.state import Incident
from gputop_tests.model.text import location, one_line, plural, shorten

MAX_CARDS, MAX_UNFOLDED, MAX_GROUPS, MAX_FRAMES = 60, 3, 20, 200
MAX_EVIDENCE_CHARS = 150_000

_Told = wording.IncidentEvent | ev.Dump
_Note = tuple[str, Content]


def tone(incident: Incident) -> str:
    return "warn" if isinstance(incident.event, ev.Suspect) or incident.outcome == "cleared" else "bad"


def incident_cards(digest: Digest) -> Iterator[Html]:
    numbered = sorted(enumerate(digest.stories, 1), key=lambda each: each[1].incident.outcome == "cleared")
    for position, (number, story) in enumerate(numbered[:MAX_CARDS]):
        incident = story.incident
        unfolded = position < MAX_UNFOLDED and (position == 0 or incident.outcome != "cleared")
        card = _card(digest, incident.event, wording.fate(incident), story.stacks, _background(story))
        yield tag(f"article.card.{tone(incident)}", folded(*card, unfolded=unfolded), id=f"incident-{number}")
    if len(numbered) > MAX_CARDS:
        yield tag("p.note", f"{len(numbered) - MAX_CARDS} more are in the timeline and in events.jsonl.")


def dump_cards(digest: Digest) -> Iterator[Html]:
    for position, dump in enumerate(list(digest.dumps)[-MAX_CARDS:]):
        card = _card(digest, dump, phrases.dump_occasion(dump), dump.stacks)
        yield tag("article.card.plain", folded(*card, unfolded=position < MAX_UNFOLDED))


def _card(
    digest: Digest, event: _Told, outcome: str, stacks: Sequence[StackGroup], background: Iterable[_Note] = ()
) -> tuple[Content, Html]:
    """The head and the body."""
    when = f"{one_line(event.worker, 40)} at {digest.when(event)}"
    remedy = event.remedy if isinstance(event, ev.Verdict) else None
    notes, traces = [*_reasons(event), *background], list(_stacks(stacks))
    if isinstance(event, ev.Crash) and (output := event.output[-20_000:].strip()):
        traces.append(folded("Last output", tag("pre", output), unfolded=True))
    evidence = digest.recording.evidence(event.evidence)
    body = tag(
        "div.card-body",
        tag("p.lede", wording.summary(event)),
        remedy and tag("p.remedy", tag("b", "What to do"), one_line(remedy, 2000)),
        tag("div.columns", terms("dl", notes) if notes else None, tag("div.traces", traces) if traces else None),
        evidence
        and folded(
            ("All the evidence ", tag("span.meta", one_line(event.evidence or "", 100))),
            tag("pre", shorten(evidence, MAX_EVIDENCE_CHARS, "\n[... the rest is in the file ...]\n")),
        ),
    )
    return card_head(wording.label(event), wording.subject(event), f"{when} · {outcome}"), body


def _reasons(event: _Told) -> Iterator[_Note]:
    if event.place:
        yield "Stopped at", tag("code", one_line(location(event.place), 300))
    if isinstance(event, ev.Verdict | ev.Dump):
        if event.chain:
            yield "Who waits", listed("ol.chain", map(one_line, event.chain[:50]))
        if event.facts:
            yield "Facts", listed("ul", map(one_line, event.facts[:50]))
    if isinstance(event, ev.Verdict):
        sureness = f"{event.confidence}, " if isinstance(event, ev.Hang) else ""
        yield "Verdict", one_line(f"{sureness}{event.kind}, pid {event.pid}", 100)


def _background(story: Story) -> Iterator[_Note]:
    if story.usual:
        yield "Time", story.usual
    if story.earlier:
        yield "Ran before it", listed("ol.tests", (one_line(test, 300) for test in story.earlier))


def _stacks(groups: Sequence[StackGroup]) -> Iterator[Html]:
    for position, group in enumerate(groups[:MAX_GROUPS]):
        frames = list(map(_frame, group.frames[:MAX_FRAMES]))
        if len(group.frames) > MAX_FRAMES:
            frames.append(_frame(Frame(f"... {len(group.frames) - MAX_FRAMES} more frames")))
        unfolded = position == 0 or (position < 3 and any(frame.own for frame in group.frames))
        yield folded(group_title(group), tag("ol.stack", frames), unfolded=unfolded)
    if len(groups) > MAX_GROUPS:
        yield tag("p.note", f"{plural(len(groups) - MAX_GROUPS, 'more stack')} in the evidence.")


def _frame(frame: Frame) -> Html:
    place = one_line(location(frame), 400)
    return tag(
        "li.own" if frame.own else "li.native" if frame.native else "li" if frame.file else "li.fold",
        tag("span.function", one_line(frame.function, 200)),
        tag("span.place", place if frame.own else "/".join(place.split("/")[-2:]), title=place),
        tag("code", one_line(frame.source.strip(), 200)) if frame.own and frame.source.strip() else None,
    )
