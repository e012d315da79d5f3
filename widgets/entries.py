"""A list of events beside the details of the chosen one: failures on one page, incidents and warnings on another."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.model.text import clock, duration
from gputop_tests.widgets.canvas import Document, Panel, placeholder
from gputop_tests.widgets.diagnosis import evidence_lines, explained_lines, section, title_lines
from gputop_tests.widgets.history.scrollback import Scrollback
from gputop_tests.widgets.labels import label_of, outcome_of, test_id
from gputop_tests.widgets.lines import Line, as_text, clean, fit, folded, paragraph, under
from gputop_tests.widgets.output import styled
from gputop_tests.widgets.stacks import frame_lines, group_lines
from gputop_tests.widgets.summary import command_of
from gputop_tests.widgets.view import View


def failures_of(view: View) -> list[ev.Event]:
    return list(reversed(view.history.failures))


def events_of(view: View) -> list[ev.Event]:
    """The events page's entries, newest first. The last is the run's start, which shows its environment."""
    state, history = view.state, view.history
    incidents = [incident.event for incident in state.incidents if not isinstance(incident.event, ev.Kill)]
    dumps = [dump for dump in history.dumps if dump.reason != "verdict"]
    found: list[ev.Event] = [*incidents, *history.kills, *history.retirements, *dumps, *state.slow]
    found += [*state.notices, *state.kernel]
    found += [state.cancel] if state.cancel else []
    return sorted(found, key=lambda event: -event.time) + ([state.start] if state.start else [])


class EntryList(Panel):
    WHEEL_STEP = 1

    def __init__(self, view: View, name: str, entries: Callable[[View], list[ev.Event]], empty: str) -> None:
        super().__init__(view)
        self.heading = [(name, "bold")]
        self.entries, self._empty = partial(entries, view), empty
        self._chosen: ev.Event | None = None

    def chosen(self) -> ev.Event | None:
        """The selected entry, which stays selected while newer ones come in above it."""
        entries = self.entries()
        self._chosen = entries[self._position(entries)] if entries else None
        return self._chosen

    def reset(self) -> None:
        self._chosen = None

    def action_move(self, step: int) -> None:
        self.action_choose(self._position(self.entries()) + step)

    def action_choose(self, position: int) -> None:
        entries = self.entries()
        self._chosen = entries[min(max(position, 0), len(entries) - 1)] if entries else None

    def body(self, width: int, height: int) -> list[Line]:
        entries = self.entries()
        if not entries:
            return placeholder(self._empty, width, height)
        at = self._position(entries)
        self.corner = [(f"{at + 1} of {len(entries)}", "faint")]
        return [
            under(f"@choose({number}) {'cursor' * (number == at)}", fit(self._row(entries[number], width), width))
            for number in self.window(range(at, at + 1), len(entries), height)
        ]

    def _position(self, entries: list[ev.Event]) -> int:
        return next((number for number, entry in enumerate(entries) if entry is self._chosen), 0)

    def _row(self, event: ev.Event, width: int) -> Line:
        badge = label_of(event)
        line = [(f"{clock(event.time - (self.view.history.timeline.start or 0)):>7} ", "faint")]
        label_width = 9 if isinstance(event, ev.TestEnd) else 15
        line += fit([(f"{badge.glyph} {badge.word}", badge.style)], label_width)
        if isinstance(event, ev.RunStart):
            return [*line, ("command and environment", "muted")]
        if test := getattr(event, "test", None):
            return line + test_id(test, width - 8 - label_width)
        return [*line, (clean(getattr(event, "summary", "")), "")]


class EntryDetail(Document):
    def __init__(self, entries: EntryList) -> None:
        super().__init__(entries.view)
        self.heading = [("Details", "bold")]
        self._entries = entries
        self._shown: ev.Event | None = None

    def text(self) -> str:
        event = self._entries.chosen()
        return as_text(_details(event, self.view, 4000 if isinstance(event, ev.TestEnd) else 200))

    def content(self, width: int) -> list[Line]:
        event = self._entries.chosen()
        if event is not self._shown:
            self._shown, self.first = event, 0
        return _details(event, self.view, width)


def _details(event: ev.Event | None, view: View, width: int) -> list[Line]:
    state = view.state
    match event:
        case ev.TestEnd():
            title = title_lines(label_of(event), f"{event.worker} · {duration(event.duration_s)}", event.test, width)
            return title + _report(event.detail or "The runner gave no report.", width)
        case ev.Verdict() | ev.Dump():
            return _explained(event, view, width)
        case ev.Kill() | ev.Crash():
            lines = _told(event, event.worker, event.summary, width)
            lines += section("Where", frame_lines([event.place], state, width, "bad") if event.place else [])
            lines += section("Last output", _report(event.output, width) if isinstance(event, ev.Crash) else [])
            return lines + evidence_lines(event.evidence, state, width)
        case ev.Slow():
            lines = _told(event, event.worker, event.summary, width) + evidence_lines(event.evidence, state, width)
            return lines + section("Stacks", group_lines(event.stacks, state, width, "accent"), "innermost first")
        case ev.Ending():
            return _told(event, event.worker, f"Its process made way for a new one: {event.why}", width)
        case ev.Notice() | ev.KernelMessage():
            return _told(event, event.kind, event.summary, width)
        case ev.Cancel():
            return _told(event, "", f"The monitor got signal {event.signal}.", width)
        case ev.RunStart():
            return _environment(event, state, width)
    return []


def _told(event: ev.Event, about: str, text: str, width: int) -> list[Line]:
    return title_lines(label_of(event), about, getattr(event, "test", None), width) + paragraph(text, width)


def _explained(event: ev.Verdict | ev.Dump, view: View, width: int) -> list[Line]:
    state, stacks = view.state, event.stacks
    lines = explained_lines(event, state, width)
    if incident := next((each for each in state.incidents if each.event is event), None):
        lines[0] = [*lines[0], (f" · {outcome_of(incident)}", "bold")]
        # Native stacks come a moment after the verdict.
        later = (dump for dump in view.history.dumps if dump.evidence == event.evidence and dump.pid == event.pid)
        stacks = next((dump.stacks for dump in later if dump.stacks and dump.test == event.test), stacks)
    lines += evidence_lines(event.evidence, state, width)
    return lines + section("Stacks", group_lines(stacks, state, width, label_of(event).style), "innermost first")


# A report is long and is drawn again and again.
@lru_cache(2)
def _report(text: str, width: int) -> list[Line]:
    lines = Scrollback(1 << 20)
    lines.write(text)
    raw = lines.tail(len(lines))
    # pytest marks the failing line with ">" and the error with "E".
    tones = [{"E ": "bad", "> ": "bold"}.get(line[:2], "") for line in raw]
    return [row for tone, line in zip(tones, styled(raw), strict=True) for row in folded(under(tone, line), width)]


def _environment(start: ev.RunStart, state: RunState, width: int) -> list[Line]:
    run = {"command": command_of(state), "host": start.host, "pid": str(start.pid), "folder": start.cwd}
    run |= {"recording": start.out, "hang after": duration(start.hang_after_s), "on hang": start.on_hang}
    lines: list[Line] = []
    for title, facts in {"run": run, **state.environment}.items():
        column = min(max(map(len, facts), default=0) + 2, width // 2)
        rows = [[*fit([(clean(name), "muted")], column), (clean(value), "")] for name, value in facts.items() if value]
        lines += section(clean(title), [part for row in rows for part in folded(row, width)])
    return lines[1:]
