"""Follow pytest's terminal output: dots, -q, -v, xdist and pytest-sugar."""

from __future__ import annotations

import re

from gputop_tests.commands.explain import sugar
from gputop_tests.commands.explain.dumps import Dump
from gputop_tests.commands.explain.logbook import CRASHED, MAX_TEXT, RUNNING, TIMED_OUT, Logbook, Reader, Started, put
from gputop_tests.commands.explain.pytest_session import Session
from gputop_tests.logformats.faulthandler import FrameLine
from gputop_tests.model.stacks import Frame
from gputop_tests.model.test_ids import TestId

_MAX_DUMPS = 64
# Besides Python files: doctests, and what plugins commonly collect.
_FILE = r"[^\s:\"'(]{1,400}\.(?:py|rst|txt|md|ipynb|ya?ml|json|toml|feature|mlir)"
_ID = rf"{_FILE}::[^\s\[]{{1,400}}(?:\[.{{0,2000}}?\](?:@\S+)?)?(?=\s|$)"
_OUTCOME = r"(PASSED|FAILED|SKIPPED|XFAIL|XPASS|ERROR|RERUN)"
_GAUGE = r"\[ *(?:(?P<percent>\d{1,3})%|(?P<done>\d{1,9}) ?/ ?(?P<of>[1-9]\d{0,8}))\]"

_BANNER = re.compile(r"=+ (.{1,300}?) =+$")
_TOTALS = re.compile(r"(?:(?:\d+|no)(?:/\d+)? [a-z ]{1,30}(?:, )?){1,12}(?:\(\d+ deselected\) )?in \d[\d.]* ?s")
_REPORTS = re.compile(r"FAILURES|ERRORS|PASSES|XFAILURES|warnings summary|short test summary|slowest|tests coverage")
_COLLECTED = re.compile(
    r"(?:collecting \.\.\. )?collected (\d{1,9}) items?(?:.* / (\d{1,9}) selected)?"
    r"|(?:\d+ workers?|gw0) \[(\d{1,9})(?: items?)?\]"
)
_HEADER = re.compile(r"platform \w+ -- Python .*pytest-|rootdir: |(?:collecting \.\.\. )?collected \d+ items?(?: /|$)")
_XDIST = re.compile(r"created: \d+/|scheduling tests via |bringing up nodes|gw0 [I\[]|\d+ workers? \[")
_STARTED = re.compile(rf"({_ID})(?: <- \S+)? ?")
_RESULT_FIRST = re.compile(rf"{_OUTCOME}(?:(?<!ERROR)(?<!FAILED)|\s*$|\s+[\[(])")
_RESULT_LAST = re.compile(rf"(?<![A-Z_ ]){_OUTCOME}(?: \(.*\))?(?: +\[[^\]]*\])*$")
_WORKER_RESULT = re.compile(rf"\[(gw\d+)\] (?:\[[^\]]{{1,20}}\] |[\d.]+m?s )?{_OUTCOME} ({_ID})")
_NODE_DOWN = re.compile(r"\[(gw\d+)\] node down: (?!keyboard)")
_CRASHED_WHILE = re.compile(r"[Ww]orker '(gw\d+)' crashed while running (['\"])(.{1,2000})\2$")
_DOTS = re.compile(rf"(?:({_FILE})(?: |$))?([.sFExXR]*)")
_GAUGE_LAST = re.compile(rf"{_GAUGE}$")
_GAUGE_ANYWHERE = re.compile(_GAUGE)
# What lands on an unfinished line of dots when the run is ended.
_LAST_WORDS = re.compile(
    r"Timeout \(|\+{3}|Fatal Python|Terminated|Killed|Aborted|Segmentation|##\["
    r"|!{3}|\[gw|\^C|-- Test timed out|Too long with"
)
_QUIET_COMMAND = re.compile(r"py\.?test\b.* (?:-[a-z]*q[a-z]*|--quiet)\b")
_HEADING = re.compile(r"[_\u2015]+ (?:ERROR at \w+ of )?((?![_ ]+$).{1,1000}?) [_\u2015]+$")
# A frame of a failure's traceback: "file:3: in f" when short, and "file:3: " or "file:3: Failed" when long.
_ENTRY = re.compile(r"(\S.{0,1000}?\.py):(\d{1,9}):(?: in (\S+)| Failed)?$")
_FAILED = re.compile(rf"(?:FAILED|ERROR) (?:\[[\d.]+s\] )?({_ID})")


class PytestLog(Reader):
    """It wants every block, since a bare row of dots has no cue to search for."""

    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._session: Session | None = None
        self._any_ended = False
        self._dump: Dump | None = None
        self._foreign_line = False
        self._workers_down: dict[str, None] = {}
        self._heading = ""
        # The traceback under that heading, until the test's captured output begins.
        self._traceback: Dump | None = None
        self._timed_out_headings: dict[str, Dump | None] = {}
        # A test id on the log's first line, which may be what is left of a longer line.
        self._doubtful = ""
        # What a wrapper has put before every line of the session.
        self._indent = ""

    def take(self, text: str) -> None:
        if "= test session starts =" in text:
            self._indent = text[: len(text) - len(text.lstrip())]
        text = text.removeprefix(self._indent)
        if self._dump is not None and self._dump.take(text):
            return
        if self._take_frame(text):
            return
        session = self._session
        if session is not None and session.reporting:
            self._take_report(text)
            return
        known = "%" in text and self._take_sugar(text)
        if session is not None and session.sugar:
            # pytest-sugar prints each failure's report at once.
            self._take_report(text)
        elif not known:
            known = ("::" in text and self._take_verbose(text)) or self._take_dots(text)
        if not known and session is not None:
            self._take_other(session, text)
        if dump := Dump.opened_by(text):
            self._open(dump)

    def close(self) -> None:
        session, self._session, self._dump = self._session, None, None
        # No short summary gave the ids of these timed-out tests, so they are matched by their reports' headings.
        for heading, traceback in self._timed_out_headings.items():
            if test := next((t for t in self._logbook.failed.values() if _heading(t.name) == heading), None):
                self._timed_out(test, traceback)
            else:
                self._logbook.stalls.append(
                    f"pytest-timeout ended {heading}. {traceback.remark if traceback else ''}".strip()
                )
        self._timed_out_headings.clear()
        if session is None or (session.reporting and not session.interrupted):
            return
        if session.xdist:
            session.running.pop(self._doubtful, None)
        self._logbook.runners.add("pytest")
        session.stopped_short(self._logbook)

    def _take_frame(self, text: str) -> bool:
        """Handle a line that begins or ends a session or one of its parts. Returns whether the line is dealt with."""
        banner = _BANNER.match(text) if text[0] == "=" else None
        title = banner[1] if banner else text
        session = self._session
        is_sugar = text.startswith(sugar.OPENING)
        if is_sugar or (banner and title == "test session starts"):
            # Test ids with no banner before them and no result among them were only a listing.
            if session is not None and (session.whole or session.done):
                self.close()
            self._session = Session(whole=True, arguments=self._arguments(), sugar=is_sugar)
            self._foreign_line = False
        elif session is None and _HEADER.match(text):
            # The banner was cut off.
            self._session = Session(whole=True)
            return False
        elif (" in " in title and _TOTALS.match(title) and (banner or session is not None or " passed" in title)) or (
            session is not None and text[0] == "R" and sugar.TOTALS.match(text)
        ):
            self._current().reporting = self._any_ended = True
            self._logbook.run_ended("pytest", title)
            self.close()
        elif banner and _REPORTS.match(title):
            self._current().reporting = True
        elif session is not None and "! KeyboardInterrupt !" in text:
            session.interrupted = True
            return False
        else:
            return False
        self._logbook.progress("pytest")
        return True

    def _take_sugar(self, text: str) -> bool:
        row = sugar.row(text)
        if row is None or not (row.is_sure or (self._session and self._session.sugar)):
            return False
        session = self._current()
        session.sugar, session.percent = True, row.percent
        session.done += 1
        if "::" in row.name:
            session.last_result = row.name[:MAX_TEXT]
        elif row.name:
            session.file = row.name
        self._went_on(session)
        return True

    def _take_verbose(self, text: str) -> bool:
        if result := _WORKER_RESULT.search(text):
            worker, outcome, name = result.groups()
            session = self._current()
            session.xdist = True
            test = session.running.pop(name[:MAX_TEXT], None) or self._logbook.start(name)
            if TestId(name).file == TestId(self._doubtful).file:
                self._doubtful = ""
            if worker in self._workers_down:
                del self._workers_down[worker]
                test.fate, test.within = CRASHED, f"worker {worker}"
                self._logbook.never_finished(test)
            session.dumps = [each for each in session.dumps if f"::{each[1].function}[" not in f"{name}["]
            self._result(session, name, outcome, text)
            return True
        if not (started := _STARTED.match(text)) or text.endswith("\\"):
            return False
        name, rest = started[1][:MAX_TEXT], text[started.end() :]
        ended = _RESULT_FIRST.match(rest) or _RESULT_LAST.search(rest[-300:])
        # Verbose output always has a banner, so this is a script that lists tests.
        if self._session is None and self._any_ended and not ended:
            return False
        session = self._current()
        if not session.xdist and (session.dots or any(dump.fate != RUNNING for _, dump in session.dumps)):
            self.close()
            session = self._current()
        if not self._logbook.recent:
            self._doubtful = name
        put(session.running, name, self._logbook.start(name))
        self._logbook.progress("pytest")
        if ended and not session.xdist:
            self._result(session, name, ended[1], text)
        return True

    def _result(self, session: Session, name: str, outcome: str, text: str) -> None:
        if not session.xdist:
            session.running.clear()
        # An error in its teardown gives a test a second result.
        session.done += outcome != "RERUN" and name != session.last_result
        session.last_result = name if outcome != "RERUN" else session.last_result
        session.read_gauge((_GAUGE_ANYWHERE if session.xdist else _GAUGE_LAST).search(text))
        if outcome in ("FAILED", "ERROR"):
            self._logbook.fail(self._logbook.start(name))
        self._went_on(session)

    def _went_on(self, session: Session) -> None:
        """Note a result. The dumps before it show no stuck test, unless other workers may have printed them."""
        self._logbook.progress("pytest")
        if not session.xdist:
            session.dumps.clear()
            self._dump = None

    def _take_dots(self, text: str) -> bool:
        session = self._session
        gauge = _GAUGE_LAST.search(text[-30:]) if text[-1] == "]" else None
        if session is None and not gauge and text[0] not in ".sFExX":
            return False
        if session is not None and (session.running or session.last_result):
            return False
        found = _DOTS.match(text)
        assert found is not None
        file, marks, rest = found[1], found[2], text[found.end() :]
        if rest[:1].islower() and marks[-1:].isalpha():
            # The last letter begins a word.
            marks, rest = marks[:-1], marks[-1] + rest
        padding = rest[: -len(gauge[0])] if gauge else rest
        clean = not padding.strip() or bool(_LAST_WORDS.match(rest))
        if not (file or (marks and (clean or marks[0] == ".")) or (gauge and clean and session)):
            return False
        if session is None:
            if not (clean and marks and (gauge or self._after_quiet_command(marks) or Dump.opened_by(rest))):
                return False
            session = self._current()
        elif not session.dots and session.whole and session.collected is None:
            return False
        if file:
            session.file, session.done_in_file = file, 0
        done = len(marks) - marks.count("R")
        session.rough |= not clean or "E" in marks or (self._foreign_line and session.dots and not session.xdist)
        session.dots, self._foreign_line = True, False
        session.done += done
        session.done_in_file += done
        # pytest pads the line when a file ends; a line that merely wraps is full.
        session.file_ended = bool(gauge) and padding.endswith("  ")
        session.read_gauge(gauge)
        if marks or file:
            self._went_on(session)
        else:
            self._logbook.progress("pytest")
        return True

    def _take_other(self, session: Session, text: str) -> None:
        if session.running and not session.xdist:
            # A test's own output has pushed its result onto a later line.
            if ended := _RESULT_FIRST.match(text) or _RESULT_LAST.search(text[-300:]):
                self._result(session, next(reversed(session.running)), ended[1], text)
        elif not (session.dots or session.done or session.running):
            self._take_header(session, text)
        self._foreign_line = True
        if "node down" in text and (down := _NODE_DOWN.search(text)):
            put(self._workers_down, down[1], None)

    def _take_header(self, session: Session, text: str) -> None:
        session.xdist |= bool(_XDIST.match(text))
        if collected := _COLLECTED.match(text):
            session.collected = int(collected[2] or collected[1] or collected[3])
        elif text.startswith("rootdir: "):
            session.root = text.removeprefix("rootdir: ").partition(", ")[0]
        elif timeout := re.fullmatch(r"timeout: (\d{1,9}(?:\.\d+)?)s", text):
            session.signal_timeout_s = float(timeout[1])
        elif text == "timeout method: thread":
            session.signal_timeout_s = None

    def _take_report(self, text: str) -> None:
        if text[0] in "_\u2015" and (heading := _HEADING.match(text)):
            self._heading, self._traceback = heading[1], Dump(TIMED_OUT)
        elif text.startswith("---"):
            self._traceback = None
        elif text[0] == "E" and "Failed: Timeout" in text:
            put(self._timed_out_headings, self._heading, self._traceback)
        elif self._traceback and (entry := _ENTRY.match(text)):
            self._traceback.take_frame(FrameLine(Frame(entry[3] or "", entry[1], int(entry[2])), outermost_first=True))
        elif "crashed while" in text and (crash := _CRASHED_WHILE.match(text)):
            self._logbook.never_finished(self._logbook.start(crash[3], CRASHED, f"worker {crash[1]}"))
        if failed := _FAILED.match(text):
            test = self._logbook.start(failed[1])
            self._logbook.fail(test)
            if "- Failed: Timeout" in text or _heading(test.name) in self._timed_out_headings:
                self._timed_out(test, self._timed_out_headings.pop(_heading(test.name), None))

    def _timed_out(self, test: Started, traceback: Dump | None) -> None:
        test.fate = TIMED_OUT
        if traceback and traceback.innermost:
            test.place = traceback.own_place
            if traceback.innermost != test.place:
                test.remark = f"The traceback's innermost frame is {traceback.innermost}."
        self._logbook.never_finished(test)

    def _open(self, dump: Dump) -> None:
        session = self._session
        # pytest-timeout closes its dump with the line that opened it.
        if session is None or (self._dump is not None and dump.fate == self._dump.fate == TIMED_OUT):
            self._dump = None
            return
        self._dump = dump
        session.dumps = [*session.dumps[1 - _MAX_DUMPS :], (self._logbook.line, dump)]

    def _current(self) -> Session:
        if self._session is None:
            self._session = Session(whole=False)
            self._session.xdist = any(_XDIST.match(text) for _, _, text in self._logbook.recent)
        return self._session

    def _after_quiet_command(self, marks: str) -> bool:
        """Whether a bare row of dots is pytest's: with -q, nothing else announces the run."""
        before = [text for _, _, text in self._logbook.recent]
        announced = any(
            _QUIET_COMMAND.search(text) or _XDIST.match(text) for text in [self._logbook.step, *before[-3:]]
        )
        return "." in marks and (announced or not before)

    def _arguments(self) -> list[str]:
        before = " ".join(text for _, _, text in self._logbook.recent)
        commands = re.split(r"\bpy\.?test ", before)
        return [word for word in commands[-1].split() if word.endswith(".py")] if len(commands) > 1 else []


def _heading(test_id: str) -> str:
    """The heading that pytest gives a test's failure report."""
    return TestId(test_id).name.replace("::", ".")
