"""pytest, as its probe reports it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.durations import seconds
from gputop_tests.model.files import replacing
from gputop_tests.model.stacks import is_plumbing, shortened
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import listed, one_line, plain
from gputop_tests.probe import protocol
from gputop_tests.probe.launchers import Membership
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.exits import zombie_status
from gputop_tests.sources.runners.base import (
    Died,
    Leaving,
    ProcessTree,
    Retired,
    Runner,
    TestBegan,
    TestFinished,
    Update,
    WorkerInfo,
)
from gputop_tests.sources.runners.pytest_channel import Channels
from gputop_tests.sources.runners.pytest_ranks import PytestRanks
from gputop_tests.sources.stacks import pyspy
from gputop_tests.sources.stacks.tools import StackError

MAX_NAME_CHARACTERS = 16_000
_MOST_LISTED = 20
# How long before the previous poll a line may have been dated, and how long before the first.
_WRITE_DELAY_S, _START_UP_S = 1.0, 60.0
# How long a test has to finish once its last report is under way.
_SETTLE_S = 2.0
_NO_BOUNDARIES = frozenset(["clue", "timer", "timeout_marker", "properties", "failure"])

_REPLACED = "Its test fails, xdist starts another worker, and the run goes on."
_RESUMED = "Its test fails, and pytest resumes with the next one."
_FINAL = "pytest ends there, and its remaining tests do not run."
_GARBLED = "A line from the pytest probe was garbled and has been skipped. A test may be missing from the counts."


@dataclass
class _Process:
    info: WorkerInfo
    key: int
    session: int
    # The pid of the session's first process.
    lead_pid: int
    is_xdist_worker: bool
    # It marks its phases in a slot, where this mark was last read, and not in lines.
    has_slot: bool
    mark: int | None = None
    is_in_test: bool = False
    began: float = 0.0
    fixture_began: float = 0.0
    facts: dict[str, Any] = field(default_factory=dict)
    # For a controller: the longest that --ramp makes one of its workers sleep before its first test.
    ramp_s: float = 0.0
    # Of the current test: when its last report began, its failure so far, and its recorded properties.
    settled: float = 0.0
    failure: str = ""
    properties: list[Any] = field(default_factory=list)


class ProbedPytest(Runner):
    def __init__(self, folder: str, listener: socket.socket | None, quarantined: Iterable[str] = ()) -> None:
        self._unmatched = dict.fromkeys(quarantined)
        self._folder = folder
        self._ranks = PytestRanks(folder)
        self._listener = listener
        self._connections: list[socket.socket] = []
        self._channels = Channels(folder)
        self._polled_at = time.perf_counter() - _START_UP_S
        # Each process by its key, and each key by the pid that the engine knows.
        self._processes: dict[int, _Process] = {}
        self._keys: dict[int, int] = {}
        # For each worker that was killed or crashed, the pid of the process that waits for it.
        self._leads: dict[int, int] = {}
        # When each controller's workers will have ramped up, by its key.
        self._ramping: dict[int, float] = {}
        self._uncollected: set[tuple[int, str]] = set()
        self._counted: set[int] = set()
        self._told: set[str] = set()
        self._lost = self._expects_files = False

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterable[Update]:
        updates: list[Update] = []
        if self._lost:
            return updates
        earliest, self._polled_at = self._polled_at - _WRITE_DELAY_S, time.perf_counter()
        to_unix = time.time() - self._polled_at
        for line in self._channels.lines():
            try:
                key, kind, at, *values = codec.loads(line)
                # A line was written since the previous poll, whatever a mocked or shifted clock says.
                now = time.perf_counter()
                at = to_unix + (at if earliest <= at <= now else now)
                if kind == "hello":
                    updates += self._hello(tree, _checked(int, key), at, values[0])
                else:
                    updates += self._message(_checked(int, key), kind, at, values)
            except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError, OverflowError):
                updates += self._tell_once("probe", _GARBLED)
        self._read_phases()
        for key, until in list(self._ramping.items()):
            is_ramping = time.time() < until
            if controller := self._processes.get(key):
                controller.info.idle = is_ramping and controller.info.phase != "exit"
            if not is_ramping:
                del self._ramping[key]
        self._take_capture_files()
        if self._channels.have_a_gap:
            self._lost = True
            summary = (
                f"pytest can no longer write to {self._folder}; is that disk full? Watching from outside instead. "
                "Markers cannot be seen from there, so no test that may have one is ended before --deadline."
            )
            updates.append(ev.Notice(kind="probe", summary=summary))
            updates += (Retired(each.info) for each in self._processes.values())
        return updates

    def before_kill(self, info: WorkerInfo, report: str) -> None:
        self._leave_note(protocol.ENDED, info, report)
        _tell_allure(self._process(info), report)

    def claim(self, info: WorkerInfo, report: str, variables: str) -> bool:
        process = self._process(info)
        if time.time() - process.settled < _SETTLE_S:
            return False
        # The probe holds still once it has seen the note. If it has said nothing by now, it will see it.
        self._leave_note(protocol.ENDED, info, _with(report, variables))
        if self._new_marks([process]) or process.key in self._channels.keys_with_news():
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, f"{protocol.ENDED}{process.key}"))
            return False
        _tell_allure(process, report)
        return True

    def before_interrupt(self, info: WorkerInfo, report: str, variables: str) -> None:
        note = {"aim": (info.test, info.phase), "report": _with(report, variables)}
        self._write(f"{protocol.INTERRUPT}{self._process(info).key}", note)

    def release(self, info: WorkerInfo, retire: str | None, ended: Iterable[int] = ()) -> None:
        self._write(f"{protocol.INTERRUPT}{self._process(info).key}", {"aim": (), "retire": retire, "ended": [*ended]})

    def variables(self, info: WorkerInfo) -> str:
        lines = []
        if self._process(info).facts.get("showlocals"):
            with contextlib.suppress(StackError, ValueError, KeyError, TypeError, StopIteration):
                thread = next(each for each in pyspy.dump(info.pid, 2, 2.0) if each["thread_name"] == "MainThread")
                for frame in thread["frames"]:
                    if frame["locals"] and not is_plumbing(shortened(frame["filename"])):
                        lines.append(f"  {frame['name']} ({shortened(frame['filename'])}:{frame['line']})")
                        lines += (f"    {each['name']} = {one_line(each['repr'], 500)}" for each in frame["locals"])
        return "\n".join(["Variables, innermost call first", *lines[:500]]) if lines else ""

    def after_crash(self, info: WorkerInfo, report: str) -> None:
        self._leave_note(protocol.CRASHED, info, report)
        _tell_allure(self._process(info), report)

    def answer(self, info: WorkerInfo, note: Mapping[str, object]) -> None:
        self._write(f"{protocol.ANSWER}{self._process(info).key}", note)

    def wind_down(self, reason: str) -> bool:
        self._write(protocol.STOP, {"reason": reason})
        return True

    def start_again(self, done: Mapping[int, Sequence[str]]) -> bool:
        return self._ranks.start_again(done)

    def last_words(self) -> Iterable[ev.Event]:
        if not self._unmatched:
            return ()
        summary = f"In the quarantine, but matching no test: {listed(self._unmatched, _MOST_LISTED)}"
        return [ev.Notice(kind="quarantine", summary=summary)]

    def _process(self, info: WorkerInfo) -> _Process:
        return self._processes[self._keys[info.pid]]

    def _leave_note(self, kind: str, info: WorkerInfo, report: str) -> None:
        process = self._process(info)
        logger, records, *_ = *procfs.read_all(f"{self._folder}/{protocol.LOG}{process.key}").split("\0"), ""
        report = _with(report, f"Its last log records\n{plain(records)}" if records and logger == info.test else "")
        report = _with(report, process.failure and f"Before that, the test had failed:\n{process.failure}")
        self._leads[info.pid] = process.lead_pid
        spent_s = max(0.0, time.time() - process.began) if process.began else 0.0
        session = protocol.RANKS_SESSION if info.membership else process.session
        note = {"session": session, "test": info.test, "phase": info.phase, "seconds": spent_s, "report": report}
        more = {"fixture": info.fixture, "time": time.time(), "properties": process.properties, "worker": info.name}
        self._write(f"{kind}{process.key}", note | more)

    def _write(self, name: str, note: Mapping[str, object]) -> None:
        path = Path(self._folder, name)
        try:
            if path.is_symlink():
                path.unlink()
            with replacing(path) as file:
                json.dump(note, file)
        except OSError:
            # The disk may be full.
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
            protocol.keep_in_memory(str(path), json.dumps(note).encode())

    def abandon(self, info: WorkerInfo) -> tuple[int, int] | None:
        # The supervisor and the controller both take this to mean "wait no longer"; anything else ignores it.
        lead = self._leads.get(info.pid)
        return (lead, signal.SIGURG) if lead else None

    def forget(self, info: WorkerInfo) -> None:
        process = self._processes.get(self._keys.get(info.pid, 0))
        if process and process.info is info:
            del self._processes[self._keys.pop(info.pid)]
            self._ranks.leave(info)
            for kind in (protocol.STACKS, protocol.LOG, protocol.INTERRUPT):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self._folder, f"{kind}{process.key}"))

    def close(self) -> None:
        self._lost = True
        self._channels.close()

    def _read_phases(self) -> None:
        marks = self._new_marks(self._processes.values())
        # A mark must not overtake the lines that were written before it.
        for key in marks.keys() - self._channels.keys_with_news() if marks else ():
            process = self._processes[key]
            process.mark, process.info.phase = marks[key], protocol.phase_of(marks[key])
            process.info.steps += 1

    def _new_marks(self, processes: Iterable[_Process]) -> dict[int, int]:
        slots, marking = self._channels.phase_slots, (each for each in processes if each.has_slot and each.is_in_test)
        return {each.key: mark for each in marking if (mark := slots[each.key]) != each.mark}

    def _message(self, key: int, kind: str, at: float, values: list[Any]) -> Iterable[Update]:
        if kind == "died":
            dead, code = self._processes.get(values[0]), _checked(int, values[1])
            return [Died(dead.info, -code if -signal.NSIG < code < 0 else None)] if dead else []
        process = self._processes.get(key)
        if process is None:
            return ()
        info = process.info
        if kind in _NO_BOUNDARIES:
            _note(process, kind, at, values)
            return ()
        info.steps += 1
        if kind == "start":
            test = _checked(str, values[0])[:MAX_NAME_CHARACTERS]
            info.test, info.phase, info.idle, process.began = test, "setup", False, at
            info.spans[-1], process.is_in_test, process.mark = (at, math.inf), True, None
            return [TestBegan(info, test, at), *(_apply_marker(info, values[1]) if len(values) > 1 else ())]
        if kind == "end":
            detail = _checked(str, values[1]) if len(values) > 1 else None
            outcome, spent_s = _checked(str, values[0]), round(max(0.0, at - process.began), 4)
            finished = TestFinished(info, info.test, at, outcome, spent_s, detail) if info.test else None
            _leave_test(process, "teardown", idle=process.is_xdist_worker)
            process.settled, process.failure, process.properties = 0.0, "", []
            return [finished] if finished else []
        if kind == "phase":
            info.phase = protocol.phase_of(_checked(int, values[0]))
        elif kind == "fixture":
            if info.fixture:
                info.shared_setup_s += max(0.0, at - process.fixture_began)
                info.spans.insert(-1, (process.fixture_began, at))
                info.fixtures.append((process.fixture_began, at, info.fixture.partition("[")[0].rpartition(":")[2]))
            info.fixture, process.fixture_began = None if values[0] is None else _checked(str, values[0]), at
        elif kind == "junit":
            info.junit_path = _checked(str, values[0])
        elif kind == "quarantined":
            for entry in _checked(list, values[0]):
                self._unmatched.pop(entry, None)
        elif kind == "gpu":
            info.gpu_news.append(_checked(dict, values[0]))
        elif kind == "settled":
            process.settled = time.time()
        elif kind == "interruptible":
            info.interrupt_signal = values[0] if values[0] in protocol.INTERRUPT_SIGNALS else None
        elif kind == "interrupted":
            info.is_interrupted = True
        elif kind == "unwound":
            info.is_unwound = True
        elif kind == "retiring":
            self._leads[info.pid] = process.lead_pid
            info.phase, info.idle, info.finished = "exit", False, True
            return [Leaving(info, _checked(str, values[0]))]
        elif kind == "collecting":
            info.test, process.began = None if values[0] is None else _checked(str, values[0]), at
        elif kind == "collected":
            return self._collected(process, _checked(int, values[0]), _checked(int, values[1]), at, float(values[2]))
        elif kind == "uncollected":
            return self._not_collected(process, _checked(str, values[0]), _checked(str, values[1]), at)
        elif kind == "exec":
            # If what follows is pytest, it says hello again.
            self._counted.discard(process.session)
            return [Retired(info)]
        elif kind == "configured":
            process.facts = _checked(dict, values[0])
            info.junit_path = process.facts["junit"] and _checked(str, process.facts["junit"])
            info.watchdog_s = float(process.facts["watchdog_s"]) or None
        elif kind == "captured":
            self._expects_files = True
        elif kind == "coordinating":
            return self._coordinate(process)
        elif kind == "debugger":
            info.debugging = bool(values[0])
        elif kind == "exit":
            _leave_test(process, "exit", idle=False)
            info.spans[-1], info.finished = (at, math.inf), process.is_xdist_worker
        elif kind == "resting":
            info.idle = True
        elif kind == "goodbye":
            info.finished = True
        return ()

    def _hello(self, tree: ProcessTree, key: int, at: float, facts: dict[str, Any]) -> list[Update]:
        session = _checked(int, facts["session"])
        pid, lead_pid = (_pid_of(tree, each, facts.get("namespace")) for each in (key, session))
        name = _checked(str, facts["name"])[:100]
        is_worker = name != "main"
        info = WorkerInfo(name, pid, "pytest", _REPLACED if is_worker else _RESUMED if facts["resumable"] else _FINAL)
        info.spans = [(at, math.inf)]
        if facts.get("stacks") and pid < protocol.KEYS_PER_NAMESPACE:
            info.stack_signal = protocol.STACK_SIGNAL
            info.stack_file = os.path.join(self._folder, f"{protocol.STACKS}{key}")
        if fields := facts.get("membership"):
            self._ranks.join(info, Membership(str(fields[0]), _checked(int, fields[1]), _checked(int, fields[2])))
        if earlier := self._processes.get(key):
            # A script has called pytest.main again.
            self._counted.discard(earlier.session)
        has_slot = bool(facts.get("has_slot")) and key < len(self._channels.phase_slots)
        self._processes[key], self._keys[pid] = _Process(info, key, session, lead_pid, is_worker, has_slot), key
        if not facts.get("obstacle"):
            return [info]
        summary = f"This pytest cannot be resumed, since {facts['obstacle']}. Without xdist, a kill or a crash ends it."
        return [info, *self._tell_once("no-resume", summary)]

    def _coordinate(self, process: _Process) -> list[Update]:
        """Replace the process's info with a coordinator's, now that it has turned out to be xdist's controller."""
        serial, process.session, process.lead_pid = process.info, process.key, process.info.pid
        self._ranks.leave(serial)
        process.info = WorkerInfo("controller", serial.pid, "pytest", "The whole pytest run ends.", coordinator=True)
        process.info.stack_signal, process.info.stack_file = serial.stack_signal, serial.stack_file
        process.info.junit_path, process.info.spans = serial.junit_path, serial.spans
        return [process.info]

    def _not_collected(self, process: _Process, file: str, detail: str, at: float) -> list[Update]:
        """Record a file that failed to import. Every worker, rank and resumed pytest reports it again."""
        failure = protocol.RANKS_SESSION if process.info.membership else process.session, file[:MAX_NAME_CHARACTERS]
        if failure in self._uncollected:
            return []
        self._uncollected.add(failure)
        name = process.info.name
        return [ev.TestEnd(time=at, worker=name, test=failure[1], outcome="error", duration_s=0.0, detail=detail)]

    def _collected(self, process: _Process, count: int, tid: int, at: float, ramp_s: float) -> list[Update]:
        info, lead = process.info, self._processes.get(process.session, process)
        own_tid = procfs.thread_ids(info.pid).get(tid) if sys.platform == "linux" else tid
        info.test, info.idle, info.tid = None, process.is_xdist_worker, None if own_tid == info.pid else own_tid
        info.spans[-1:] = (info.spans[-1][0], at), (at, math.inf)
        lead.ramp_s = max(lead.ramp_s, ramp_s)
        if lead.ramp_s and lead.info.coordinator:
            # The sleeps begin once the last worker has collected.
            self._ramping[lead.key] = at + lead.ramp_s
        if process.session in self._counted or (info.membership and not self._ranks.collected(info, process.key)):
            return []
        self._counted.add(process.session)
        if lead.info.coordinator:
            lead.info.phase = "call"
        facts = {name: lead.facts.get(name) for name in ("executable", "python", "cwd", "rootdir")}
        facts |= {name: json.dumps(lead.facts.get(name)) for name in ("args", "targets")}
        facts["path"] = json.dumps([each for each in lead.facts.get("path", ()) if self._folder not in each])
        return [ev.Collected(tests=count), ev.Environment(facts={"pytest": {k: str(v) for k, v in facts.items()}})]

    def _take_capture_files(self) -> None:
        while self._listener and self._expects_files:
            try:
                self._connections.append(self._listener.accept()[0])
            except OSError:
                self._expects_files = False
                break
            self._connections[-1].setblocking(False)
        for connection in list(self._connections):
            try:
                sender = connection.recv(32, socket.MSG_PEEK)
                process = self._processes.get(int(sender or 0))
                if sender and process is None:
                    # The sender's "hello" has not been read from the channel yet.
                    continue
                files = socket.recv_fds(connection, 32, 2)[1]
            except BlockingIOError:
                continue
            except (OSError, ValueError):
                process, files = None, []
            for fd in files:
                os.set_inheritable(fd, False)
            if process:
                process.info.output_files = tuple(files)
            self._connections.remove(connection)
            connection.close()

    def _tell_once(self, kind: str, summary: str) -> list[Update]:
        is_new = kind not in self._told
        self._told.add(kind)
        return [ev.Notice(kind=kind, summary=summary)] if is_new else []


def _note(process: _Process, kind: str, at: float, values: list[Any]) -> None:
    info = process.info
    if kind == "clue":
        info.clues.append((at, _checked(dict, values[0])))
    elif kind == "timer":
        # It can be set before we hear of the test's start, as the runner's wrapper may be outside ours.
        spent_s = max(0.0, at - process.began) if info.test else 0.0
        info.timer_s = spent_s + float(values[0]) if values and values[0] else None
        info.has_alarm = values[1] == "signal" if values else info.has_alarm
    elif kind == "timeout_marker":
        info.timeout_marker_s = float(values[0])
    elif kind == "failure":
        process.failure = _checked(str, values[0])
    else:
        process.properties += _checked(list, values[0])


def _with(report: str, section: str) -> str:
    """Add a section to the part of a report that the terminal shows."""
    opening, separator, details = report.partition(protocol.DETAILS)
    return f"{opening}\n\n{section.rstrip()}{separator}{details}" if section else report


def _tell_allure(process: _Process, report: str) -> None:
    """Write the result that a dead process cannot, or Allure would show the run as green."""
    folder, test, now_ms = process.facts.get("allure"), TestId(process.info.test or ""), int(time.time() * 1000)
    if not folder or "::" not in test:
        return
    module = test.file.removesuffix(".py").replace("/", ".")
    name = "#".join([".".join([module, *test.without_parameters.split("::")[1:-1]]), test.function])
    own_id, details = str(uuid.uuid4()), {"message": report.partition("\n")[0], "trace": report}
    result = {"uuid": own_id, "name": test.function + test.without_group.removeprefix(test.without_parameters)}
    result |= {"fullName": name, "historyId": hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()}
    rest = {"status": "broken", "statusDetails": details, "start": int(process.began * 1000), "stop": now_ms}
    with contextlib.suppress(OSError, TypeError), replacing(Path(folder, f"{own_id}-result.json")) as file:
        json.dump(result | rest | {"labels": [{"name": "suite", "value": module.rpartition(".")[2]}]}, file)


def _leave_test(process: _Process, phase: str, idle: bool) -> None:
    info, process.is_in_test = process.info, False
    info.phase = phase
    info.timer_s = info.timeout_marker_s = None
    info.test, info.idle, info.debugging, info.fixture, info.shared_setup_s = None, idle, False, None, 0.0
    info.timeout_s, info.hang_after_s, info.patience_s, info.exempt = None, None, None, False


def _apply_marker(info: WorkerInfo, marker: dict[str, Any]) -> list[Update]:
    try:
        if marker.keys() - {"timeout", "hang_after", "patience", "exempt"}:
            raise ValueError("it takes only the keywords timeout, hang_after, patience and exempt.")
        info.timeout_s, info.hang_after_s, info.patience_s = (
            None if marker.get(name) is None else seconds(str(marker[name]))
            for name in ("timeout", "hang_after", "patience")
        )
        info.exempt = bool(marker.get("exempt"))
    except ValueError as error:
        # The marker's author meant to change the limits, and most likely to raise them.
        info.exempt = True
        summary = f"The gputop marker on {info.test} is wrong: {error} That test is not judged."
        return [ev.Notice(kind="marker", summary=summary)]
    return []


def _pid_of(tree: ProcessTree, key: int, namespace: object) -> int:
    """The pid of the run's process that has this key. For any other live process, a number that no process has."""
    is_contained, pid = divmod(key, protocol.KEYS_PER_NAMESPACE)
    if key <= 0:
        raise ValueError("not a key")
    if not is_contained:
        is_ours = tree.adopt(pid) or zombie_status(pid) is not None or not psutil.pid_exists(pid)
        return pid if is_ours else protocol.KEYS_PER_NAMESPACE + pid
    neighbours = (each for each in psutil.pids() if namespace and protocol.pid_namespace(each) == namespace)
    return next((each for each in neighbours if procfs.inner_id(each) == pid and tree.adopt(each)), key)


def _checked(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value
