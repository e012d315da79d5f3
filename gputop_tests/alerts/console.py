"""What headless mode prints to stderr, between the lines of the run's own output."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gputop_tests.alerts import ci, log_text, wording
from gputop_tests.alerts.rerun import rerun_command
from gputop_tests.alerts.stderr import BackgroundWriter
from gputop_tests.model import events as ev
from gputop_tests.model.render import stack_text
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.state import RunState
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration, one_line, plural, shorten
from gputop_tests.recording.reader import evidence_in

MAX_FOLDED_CHARS = 100_000
MAX_SUMMARY_ROWS = 50
MAX_OUTPUT_CHARS = 4000

_RED, _YELLOW, _GREEN, _DIM = "1;31", "1;33", "32", "2"


def closing_summary(state: RunState) -> str:
    """The run's incidents, without a final line feed. Empty when there were none."""
    lines = _closing_lines(state, is_told=False)
    return _paragraph(f"{wording.PROGRAM}: ", lines[0], lines[1:]).rstrip("\n") if lines else ""


class Console:
    """The sink that prints to stderr. ``mid_line`` says whether the command's output has stopped within a line."""

    def __init__(self, settings: Settings, *, prefix: str = "", mid_line: Callable[[], bool] = lambda: False) -> None:
        self._status_every_s = settings.status_every
        self._name = f"{wording.PROGRAM} [{one_line(prefix, 80)}]: " if prefix else f"{wording.PROGRAM}: "
        self._mid_line = mid_line
        self._annotations: Counter[str] = Counter()
        self._coloured = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and os.isatty(2)
        self._writer = BackgroundWriter()
        self._output_at: float | None = None
        self._status_at = 0.0
        # Nothing has come from the run since our last line.
        self._spoke_last = False
        self._connected: bool | None = None
        # The verdicts that were printed and have been neither cleared nor killed, by worker.
        self._open: dict[str, ev.Verdict] = {}
        # The dumps taken just before a kill or the run's end, by worker and test.
        self._last_dumps: dict[tuple[str, str | None], ev.Dump] = {}
        # By worker: the end of its test's captured output, and the native calls that have been shown for that test.
        self._captured: dict[str, str] = {}
        self._native: dict[str, str] = {}
        self._state: RunState | None = None
        self._concluded = False

    def handle(self, event: ev.Event, state: RunState) -> None:
        self._state = state
        match event:
            case ev.TestStart():
                self._captured[event.worker] = self._native[event.worker] = ""
            case ev.TestEnd():
                pass
            case ev.Output(worker=None):
                self._output_at, self._spoke_last = event.time, False
            case ev.Output(worker=str(worker)):
                self._captured[worker] = (self._captured.get(worker, "") + event.text)[-MAX_OUTPUT_CHARS:]
            case ev.Sample():
                self._status(event.time, state)
            case ev.Verdict():
                self._verdict(event, state)
            case ev.Cleared():
                self._cleared(event, state)
            case ev.Kill():
                self._kill(event, state)
            case ev.Crash():
                self._alert(event, state, wording.title(event), ())
            case ev.Slow():
                self._alert(event, state, wording.title(event), event.stacks)
            case ev.Ending(step="retire"):
                why = f": {one_line(event.why, 600)}" if event.why else ""
                self._say(f"{one_line(event.worker, 60)} makes way for a new process{why}", colour=_YELLOW)
            case ev.Dump():
                self._dump(event, state)
            case ev.Cancel():
                self._say(f"cancelled by {wording.signal_name(event.signal)}", colour=_YELLOW)
            case ev.Notice():
                self._say(f"warning: {one_line(event.summary, 2000)}", colour=_YELLOW)
            case ev.KernelMessage():
                self._say(f"kernel: {one_line(event.summary, 2000)}", colour=_YELLOW)
            case ev.Link():
                self._link(event)
            case ev.RunStart(mode="attach"):
                command = one_line(shlex.join(event.command), 200)
                self._say(f"watching pid {event.pid} on {one_line(event.host, 80)}: {command}", colour=_DIM)
            case ev.RunEnd():
                self._conclude(state)

    def close(self) -> None:
        # Someone who leaves a run before its end gets the summary too.
        if self._state:
            self._conclude(self._state)
        self._writer.close()

    def _status(self, now: float, state: RunState) -> None:
        if self._output_at is None or now < self._output_at:
            self._output_at = now
        if now - max(self._output_at, min(self._status_at, now)) >= self._status_every_s:
            self._status_at = now
            line = log_text.status_line(state, now - self._output_at)
            self._say(line, colour=_DIM, on_new_line=self._spoke_last)

    def _verdict(self, event: ev.Verdict, state: RunState) -> None:
        earlier, self._open[event.worker] = self._open.get(event.worker), event
        sureness = f"{event.confidence}, " if isinstance(event, ev.Hang) else ""
        title = f"{wording.title(event)} ({one_line(sureness + event.kind, 60)}, pid {event.pid})"
        if earlier and (earlier.pid, earlier.test, earlier.place) == (event.pid, event.test, event.place):
            is_new = event.remedy and event.remedy != earlier.remedy
            advice = [f"To do: {one_line(event.remedy or '', 600)}"] if is_new else []
            self._tell(event, state, title, [wording.summary(event), *advice])
            self._native_calls(event)
        else:
            self._alert(event, state, title, event.stacks)

    def _cleared(self, event: ev.Cleared, state: RunState) -> None:
        if verdict := next((each for each in self._open.values() if each.id == event.id), None):
            del self._open[verdict.worker]
            failed = any(each.failed for each in state.incidents if each.event is verdict)
            after = duration(verdict.quiet_s + max(event.time - verdict.time, 0))
            form, colour = (wording.FAILED, _YELLOW) if failed else (wording.CLEARED, _GREEN)
            self._say(form.format(time=after, title=wording.title(verdict)), colour=colour)

    def _kill(self, event: ev.Kill, state: RunState) -> None:
        verdict, worker = self._open.pop(event.worker, None), state.workers.get(event.worker)
        dump = worker.dump if worker and worker.dump and worker.dump.test == event.test else None
        who, subject, title = one_line(event.worker, 60), wording.subject(event), wording.title(event)
        if not verdict and not (dump and dump.reason == "deadline"):
            self._alert(event, state, title, dump.stacks if dump else ())
            return
        form = wording.INTERRUPTED if event.how == "interrupt" else wording.KILLED
        who += f" ({plural(len(event.pids), 'process')})" * (form is wording.KILLED)
        line = f"{form.format(worker=who, reason=wording.kill_reason(event))}: {subject}"
        # A suspect's annotation was only a warning.
        marks = partial(self._annotation, "error", title, event, state)
        self._say(line, colour=_RED, then=marks if isinstance(verdict, ev.Suspect) else str)

    def _dump(self, event: ev.Dump, state: RunState) -> None:
        worker = one_line(event.worker, 60)
        if event.reason not in ("user", "verdict") and len(self._last_dumps) < MAX_SUMMARY_ROWS:
            self._last_dumps[event.worker, event.test] = event
        if event.reason in ("cancel", "deadline"):
            title = wording.WAS_IN.format(worker=worker, pid=event.pid, subject=wording.subject(event))
            self._alert(event, state, title, event.stacks)
        elif event.reason == "user":
            path = wording.evidence_path(event.evidence, state)
            self._say(f"dumped {worker} (pid {event.pid}): {path or wording.subject(event)}")
        elif event.worker in self._open:
            self._native_calls(event)

    def _native_calls(self, event: ev.Verdict | ev.Dump) -> None:
        """Native frames may be read only after the alert has gone out."""
        if not self._native.get(event.worker) and (calls := log_text.native_calls(event.stacks)):
            self._native[event.worker] = calls
            self._say(f"native frames of {calls}")

    def _link(self, event: ev.Link) -> None:
        was, self._connected = self._connected, event.connected
        detail = f": {one_line(event.detail)}" if event.detail else ""
        if event.connected and was is False:
            self._say(f"connected{detail}", colour=_GREEN)
        elif not event.connected and was is not False:
            self._say(f"{'connection lost' if was else 'not connected'}{detail}", colour=_YELLOW)

    def _alert(self, event: wording.Told, state: RunState, title: str, stacks: Sequence[StackGroup]) -> None:
        self._native[event.worker] = log_text.native_calls(stacks)
        usual, output = wording.against_usual(event, state), self._captured.get(event.worker, "")
        lines = list(log_text.alert_lines(event, stacks, usual, output))
        if command := rerun_command(event.test, state):
            lines.append(f"Rerun: {one_line(command, 4000)}")
        self._tell(event, state, title, lines)

    def _tell(self, event: wording.Told, state: RunState, title: str, lines: list[str]) -> None:
        if path := wording.evidence_path(event.evidence, state):
            lines.append(f"Evidence: {path}")
        mild = isinstance(event, ev.Suspect) or (isinstance(event, ev.Dump) and event.reason == "cancel")
        level = "notice" if isinstance(event, ev.Slow) else "warning" if mild else "error"

        def for_ci() -> str:
            text = self._annotation(level, title, event, state)
            if (fold := ci.folding()) and (evidence := _evidence(state.start.out if state.start else "", event)):
                text += fold(f"Evidence: {wording.subject(event)}", evidence)
            return text

        self._say(title, lines, colour=_RED if level == "error" else _YELLOW, then=for_ci)

    def _annotation(self, level: str, title: str, event: wording.Told, state: RunState) -> str:
        self._annotations[level] += 1
        if not ci.on_github() or self._annotations[level] > ci.MAX_ANNOTATIONS_PER_LEVEL:
            return ""
        cwd = state.start.cwd if state.start else ""
        return ci.annotation(level, title, wording.summary(event), _places(event), cwd)

    def _conclude(self, state: RunState) -> None:
        if self._concluded:
            return
        self._concluded = True
        lines = _closing_lines(state, is_told=True)
        if not lines:
            if state.end and state.start and state.start.mode == "attach":
                self._say(f"no incidents; {log_text.overview(state)}", colour=_GREEN)
            return
        incidents = log_text.worst(state.incidents, MAX_SUMMARY_ROWS)
        events = [incident.event for incident in incidents]
        rows = [
            (wording.label(event), wording.subject(event), event.worker, wording.fate(each), wording.summary(event))
            for each, event in zip(incidents, events, strict=True)
        ]
        dumps = dict(self._last_dumps)
        # A kill's stacks are in the dump that came before it.
        titled = [(wording.title(each), dumps.pop((each.worker, each.test), each)) for each in events]
        titled += [(f"{each.worker} was in {wording.subject(each)}", each) for each in dumps.values()]
        tally = wording.tally(list(state.incidents))
        heading = self._name + (tally or ("the run was cancelled" if state.cancel else "warnings"))
        overview = log_text.overview(state)

        def for_ci() -> str:
            details = {title: "\n".join(log_text.incident_lines(event)) for title, event in titled}
            try:
                ci.summarise(heading, overview, rows, details)
            except OSError as error:
                return f"{self._name}warning: Cannot write the step summary: {error.strerror}.\n"
            return ""

        self._say(lines[0], lines[1:], colour="1", then=for_ci)

    def _say(
        self,
        first: str,
        rest: Iterable[str] = (),
        *,
        colour: str = "",
        then: Callable[[], str] = str,
        on_new_line: bool = False,
    ) -> None:
        text = _paragraph(self._name, first, rest)
        if colour and self._coloured:
            text = f"\x1b[{colour}m" + text.replace("\n", "\x1b[0m\n", 1)
        self._spoke_last = True

        def piece() -> str:
            whole = text + then()
            return f"\n{whole}" if not on_new_line and self._mid_line() else whole

        self._writer.submit(piece)


def _paragraph(name: str, first: str, rest: Iterable[str]) -> str:
    return ci.harmless(f"{name}{first}\n" + "".join(f"    {line}\n" for line in rest))


def _closing_lines(state: RunState, is_told: bool) -> list[str]:
    lines = log_text.closing_lines(state, is_told)
    if lines and state.start and state.start.out:
        lines.append(f"Full report: gputop-tests report {shlex.quote(one_line(state.start.out))}")
    return lines


def _places(event: wording.Told) -> list[Frame]:
    """Where to put an annotation, best first."""
    places = [event.place] if event.place else []
    if isinstance(event, ev.Verdict | ev.Dump | ev.Slow) and event.stacks:
        places += (frame for frame in event.stacks[0].frames if frame.own)
    file = TestId(event.test or "").file
    return [*places, Frame("", file)] if file != (event.test or "") or file.endswith(".py") else places


def _evidence(out: str, event: wording.Told) -> str:
    text = evidence_in(out, event.evidence)
    if text is None and isinstance(event, ev.Verdict | ev.Dump):
        text = stack_text(event.stacks)
    return shorten(text or "", MAX_FOLDED_CHARS, "\n[... the rest is in the evidence file ...]\n")
