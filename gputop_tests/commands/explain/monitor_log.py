"""Follow the lines that gputop-tests itself printed, in the log of a job that ran under it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gputop_tests.alerts import wording
from gputop_tests.commands.explain.logbook import CRASHED, ENDED, MAX_TEXT, RUNNING, TIMED_OUT, Logbook, put, quoted

_NAME = re.compile(rf"{wording.PROGRAM}(?: \[.{{1,100}}?\])?: ")
_INDENT = "    "
_FATES = {
    "HANG": RUNNING,
    "SUSPECT": RUNNING,
    "CRASH": CRASHED,
    "TIMEOUT": TIMED_OUT,
    "DEADLINE": ENDED,
    "KILLED": ENDED,
    "INTERRUPTED": ENDED,
}
_WORKER, _SUBJECT = "(?P<worker>[^:]+)", "(?P<subject>.+?)"
_TITLE = wording.TITLE.format(label=f"(?P<label>{'|'.join(_FATES)})", worker=_WORKER, subject=_SUBJECT)
_VERDICT = re.compile(rf"{_TITLE}(?: \([\w, -]+, pid \d+\))?$")
_CLEARED, _FAILED = (
    re.compile(form.format(time="[^:]+", title=_TITLE) + "$") for form in (wording.CLEARED, wording.FAILED)
)
_KILLED = re.compile(wording.KILLED.format(worker=r"(?P<worker>.+?)(?: \(\d+ process(?:es)?\))?", reason=""))
_INTERRUPTED = re.compile(wording.INTERRUPTED.format(worker="(?P<worker>.+?)", reason=""))
_WAS_IN = re.compile(
    re.sub("[()]", r"\\\g<0>", wording.WAS_IN).format(worker="(?P<worker>.+?)", pid=r"\d+", subject=_SUBJECT) + "$"
)
# The rows of the monitor's closing summary.
_OUTCOME = re.compile(rf"{_TITLE} - (?P<fate>killed|interrupted|failed|cleared|died|still|its worker)(?: [\w .]+)?$")
_CUT_SHORT = re.compile(wording.CUT_SHORT.format(worker=_WORKER, subject=_SUBJECT) + "$")
# One worker's part of the status line that the monitor prints while the run is silent.
_ACTIVITY = re.compile(r"(?P<worker>[A-Za-z]\S*) (?P<subject>.+) \(\d[^()]*\)")
_PHASE = re.compile(r" \(in (?:setup|teardown)\)$")
_NO_TEST = re.compile(rf"{'|'.join(wording.NO_TEST.values())}|collection|exit|setup|teardown|.* \(in collection\)")
# The place has a line of its own, or is the first of the user's frames in a stack.
_PLACE = re.compile(r"At: +(.+?) in \S+$|> \S+ \((.+:\d+)\)$")


@dataclass(slots=True)
class _Incident:
    subject: str
    line: int
    fate: str = RUNNING
    # HANG, for example. Empty for a test that was only seen running.
    label: str = ""
    summary: str = ""
    place: str = ""


class MonitorLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        # By worker and subject.
        self._incidents: dict[tuple[str, str], _Incident] = {}
        # The workers and subjects in the monitor's last status line, and that line's number.
        self._active: list[tuple[str, str]] = []
        self._active_line = 0
        self._in_paragraph = False
        # The incident that the current paragraph is about.
        self._incident: _Incident | None = None

    def wants(self, block: str) -> bool:
        return self._in_paragraph or wording.PROGRAM in block

    def take(self, text: str) -> bool:
        """Read one line. Returns whether the monitor printed it."""
        if name := _NAME.match(text):
            self._in_paragraph, self._incident = True, None
            self._take_heading(text[name.end() :][: 2 * MAX_TEXT])
        elif self._in_paragraph and text.startswith(_INDENT):
            self._take_detail(text.strip()[: 2 * MAX_TEXT])
        else:
            self._in_paragraph = False
        return self._in_paragraph

    def close(self) -> None:
        logbook = self._logbook
        for key in self._active if self._active_line > logbook.progress_line else ():
            self._incidents.setdefault(key, _Incident(key[1], self._active_line))
        if any(
            each.fate == RUNNING and (each.label or not _NO_TEST.fullmatch(each.subject))
            for each in self._incidents.values()
        ):
            # The monitor named what was stuck, so the other readers' guesses are dropped.
            logbook.stalls.clear()
            logbook.unfinished = {name: test for name, test in logbook.unfinished.items() if not test.from_stack}
        for incident in self._incidents.values():
            self._record(incident)

    def _record(self, incident: _Incident) -> None:
        logbook = self._logbook
        said = f": {quoted(incident.summary, 600)}" if incident.summary else ""
        report = f"gputop-tests reported {incident.label or 'it'} on line {incident.line}"
        if not _NO_TEST.fullmatch(incident.subject):
            test = logbook.start(incident.subject, incident.fate)
            test.line, test.place, test.remark = incident.line, incident.place, f"{report}{said}."
            logbook.overflowed |= put(logbook.unfinished, test.name, test)
        elif incident.label:
            never_exited = " The tests were over, but their process never exited." * (
                incident.subject == wording.NO_TEST["exit"] and incident.label in ("HANG", "SUSPECT")
            )
            logbook.stalls.append(f"{report}, in {incident.subject}{said}.{never_exited}")
        else:
            return
        logbook.runners.add("gputop-tests")

    def _take_heading(self, text: str) -> None:
        if found := _VERDICT.match(text) or _WAS_IN.match(text):
            self._open(found)
        elif cleared := _CLEARED.match(text) or _FAILED.match(text):
            self._incidents.pop(_key(cleared), None)
        elif killed := _KILLED.match(text) or _INTERRUPTED.match(text):
            self._logbook.resumed, self._active = True, []
            for (worker, _), incident in self._incidents.items():
                if worker == killed["worker"] and incident.fate == RUNNING:
                    incident.fate = ENDED
        elif text.startswith(wording.NO_OUTPUT.format(time="")):
            self._active = [_key(found) for found in map(_ACTIVITY.fullmatch, text.split("; ")[1:]) if found]
            self._active_line = self._logbook.line
        elif "; exit code " in text:
            self._active = []

    def _take_detail(self, text: str) -> None:
        if row := _OUTCOME.match(text):
            if row["fate"] in ("cleared", "failed"):
                self._incident = None
            elif (incident := self._open(row)).fate == RUNNING and row["fate"] in ("killed", "interrupted"):
                incident.fate = ENDED
        elif row := _CUT_SHORT.match(text):
            self._open(row)
            self._incident = None
        elif self._incident and not self._incident.summary and not text.startswith(("Full report: ", "Warning: ")):
            self._incident.summary = text
        elif self._incident and (place := _PLACE.match(text)):
            self._incident.place = self._incident.place or place[1] or place[2]

    def _open(self, found: re.Match[str]) -> _Incident:
        key, label = _key(found), found.groupdict().get("label", "")
        incident = self._incidents.get(key)
        # A suspect may harden into a hang, or end in a kill. The closing summary only repeats them.
        if incident is None or (label not in ("", incident.label) and "fate" not in found.groupdict()):
            incident = _Incident(key[1], self._logbook.line, _FATES.get(label, RUNNING), label)
            put(self._incidents, key, incident)
        self._logbook.resumed |= incident.fate != RUNNING
        self._incident = incident
        return incident


def _key(found: re.Match[str]) -> tuple[str, str]:
    return found["worker"], _PHASE.sub("", found["subject"])
