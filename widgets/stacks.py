"""Stacks as lines: the user's own frames stand out, with their source."""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence

from gputop_tests.diagnosis.words.jobs import names
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.state import RunState
from gputop_tests.model.text import plural
from gputop_tests.widgets.canvas import Panel, placeholder
from gputop_tests.widgets.labels import label_of, place_of, status_of, test_of, verdict_of
from gputop_tests.widgets.lines import Line, clean, fit, joined, under

_TOKEN = re.compile(
    r"""(?P<faint>\#.*)|(?P<good>"[^"]*"|'[^']*')|(?P<warn>\b\d[\w.]*)"""
    rf"|(?P<violet>\b(?:{'|'.join(keyword.kwlist)})\b)|(?P<accent>\w+(?=\())|\w+|\s+|."
)


def source_line(source: str) -> Line:
    return [(token[0], token.lastgroup or "text") for token in _TOKEN.finditer(clean(source.strip(), 300))]


def frame_lines(frames: Sequence[Frame], state: RunState, width: int, colour: str = "accent") -> list[Line]:
    """Draw frames, innermost first. The innermost line of the user's own code is highlighted in ``colour``."""
    marked = next((frame for frame in frames if frame.own), None)
    lines: list[Line] = []
    for frame in frames:
        function = clean(frame.function, max(width * 3 // 5, 12) if frame.file else width - 2)
        if not frame.file and not frame.native:
            lines.append([(f"  {function}", "faint")])
            continue
        style = "bold text" if frame.own else "violet/80" if frame.native else "muted"
        place, room = place_of(frame, state), width - len(function) - 4
        place = clean(place if len(place) <= room else place.rpartition("/")[2], room)
        mark = ("▶ ", colour) if frame is marked else ("  ", "")
        lines.append([mark, (function, style), (f"  {place}", "accent" if frame.own else "faint")])
        if frame.own and frame.source:
            source = fit([(f"{frame.line:>4} ", "faint"), *source_line(frame.source)], width - 2)
            lines.append([("  ", ""), *under(f"on:{colour}/16" if frame is marked else "on:text/5", source)])
    return lines


def group_lines(groups: Sequence[StackGroup], state: RunState, width: int, colour: str) -> list[Line]:
    lines: list[Line] = []
    for group in groups:
        count = [(plural(len(group.members), "thread"), "bold teal")] if len(group.members) > 1 else []
        wait = [(clean(group.wait, width // 2), "warn")] if group.wait else []
        members = clean(_members(group), max(width - len(group.wait) - 13 * bool(count) - 2, width // 3))
        lines += [joined([count, [(members, "teal" if count else "bold teal")], wait])]
        lines += [*frame_lines(group.frames, state, width, colour), []]
    return lines[:-1]


def _members(group: StackGroup) -> str:
    """Name a group's threads briefly. A process that they all share is left out, and ranks go by their numbers."""
    threads = ", ".join(group.threads[:20])
    if len(group.members) > 1 and group.ranks and len(group.ranks) == len(group.pids):
        return f"{names(group.ranks)}: {threads}"
    return threads if len(group.members) > 1 and len(group.pids) == 1 else ", ".join(group.members[:8])


class StackPanel(Panel):
    """The stack of the selected worker's test."""

    def body(self, width: int, height: int) -> list[Line]:
        state, worker = self.view.state, self.view.worker
        self.heading, self.corner, self.footnote = [("Stack", "bold @screen.show('diagnosis')")], [], []
        if worker is None or worker.ended:
            return placeholder("It has ended." if worker else "No worker is selected.", width, height)
        self.heading += [(f" {clean(worker.start.worker, 16)}", "accent"), (f" pid {worker.start.pid}", "faint")]
        self.corner = [(clean(worker.sample.wait, 20), "muted")] if worker.sample and worker.sample.wait else []
        verdict = part.verdict if (part := self.view.part) else verdict_of(worker)
        frames = worker.stack.frames if worker.stack and worker.stack.test == test_of(worker) else ()
        if verdict and verdict.stacks and not frames:
            # A job's verdict holds every rank's stacks.
            own = (group for group in verdict.stacks if worker.start.pid in group.pids)
            frames = next((group.frames for group in (own if part else verdict.stacks)), ())
        if not frames and worker.stack and test_of(worker):
            # Quick tests end before they are sampled; an empty panel would flicker.
            frames, self.footnote = worker.stack.frames, [("from an earlier test", "faint")]
        if not frames:
            is_resting = status_of(worker) in ("idle", "ending")
            return placeholder("No test is running." if is_resting else why_no_stack(state), width, height)
        lines = frame_lines(frames, state, width, label_of(verdict).style if verdict else "accent")
        # Deep in a library, the user's own line matters more than the frames between it and the top.
        at = next((y for y, line in enumerate(lines) if line[0][0] == "▶ "), 0)
        if height >= 4 and at + 2 > height:
            lines[height - 3 : at] = [[(f"  … {plural(at - height + 3, 'frame')}", "faint")]]
        return lines


def why_no_stack(state: RunState) -> str:
    if any(notice.kind == "no-ptrace" for notice in state.notices):
        return "No stack: ptrace was refused."
    return "No stack has been sampled yet."
