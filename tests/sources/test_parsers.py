"""No input makes a parser raise anything that its caller does not expect, and what is written reads back whole."""

import ctypes
import dataclasses
import json
import os
import platform
import shutil
import struct
import sys
import typing
from types import SimpleNamespace

import pytest
from harness import linux_only, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.diagnosis.words import crashes
from gputop_tests.launch.injection import ProbeFolder
from gputop_tests.logformats.crashes import fatal_report, signal_in
from gputop_tests.model import codec, text
from gputop_tests.model import events as ev
from gputop_tests.model.durations import seconds
from gputop_tests.model.processes import Call
from gputop_tests.model.state import RunState
from gputop_tests.probe import protocol
from gputop_tests.recording.reader import Recording
from gputop_tests.recording.writer import Recorder
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.capture import Capture
from gputop_tests.sources.runners.base import WorkerInfo
from gputop_tests.sources.runners.pytest_probe import ProbedPytest
from gputop_tests.sources.stacks import faulthandler, native, tools
from gputop_tests.sources.waits import syscalls, timers

seeded = settings(max_examples=150)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


def values_of(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return st.builds(hint, **{field.name: values_of(hints[field.name]) for field in dataclasses.fields(hint)})
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(st.text(max_size=5), values_of(arguments[1]), max_size=2)
    if origin:
        return st.none() | values_of(arguments[0])
    return {int: st.integers(-(2**53), 2**53), float: st.floats(-1e15, 1e15), str: st.text(max_size=9)}.get(
        hint, st.booleans()
    )


events = st.one_of([values_of(kind) for kind in ev.EVENT_TYPES.values()])


@seeded
@given(st.lists(events, max_size=5))
def test_any_events_survive_the_round_trip_and_the_reducer(some):
    state = RunState()
    for event in some:
        line = codec.encode(event)
        assert line.count(b"\n") == 1
        assert codec.decode(line) == event
        state.apply(event)


@seeded
@given(events, st.data())
def test_a_damaged_event_is_a_bad_line_or_a_well_typed_event(event, data):
    fields = json.loads(codec.encode(event))
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(any_json)
    try:
        decoded = codec.decode(json.dumps(fields))
    except codec.BadLine:
        return
    assert decoded is None or codec.decode(codec.encode(decoded)) == decoded


def test_a_recording_opens_as_far_as_it_is_whole(tmp_path):
    first, second = ev.Collected(time=1, tests=1), ev.RunEnd(time=2, exit_code=0)
    future = b'{"v":1,"type":"yet_to_come","time":1}\n'
    too_long = b'{"type":"collected","time":1,"tests":1,"x":"' + b"x" * codec.MAX_LINE_BYTES + b'"}\n'
    lines = [codec.encode(first), future, b"\xff\n", too_long, codec.encode(second), b'{"v":1,"ty']
    (tmp_path / "events.jsonl").write_bytes(b"".join(lines))
    recording = Recording(tmp_path)
    assert list(recording.read()) == [first, second]
    assert recording.torn
    assert recording.damaged_lines >= 2
    assert recording.evidence("../elsewhere") is None


def test_an_event_too_large_to_read_back_is_cut_down(tmp_path):
    huge = ev.TestEnd(worker="gw0", test="t", outcome="failed", duration_s=1, detail="\U0001f600" * 10**6)
    line = codec.encode(huge)
    assert len(line) <= codec.MAX_LINE_BYTES
    assert codec.decode(line).outcome == "failed"


def test_a_second_run_into_one_folder_keeps_the_first(tmp_path):
    for code in (1, 2):
        recorder = Recorder(tmp_path, pytest.fail)
        recorder.handle(ev.RunEnd(exit_code=code), RunState())
        recorder.close()
    (earlier,) = tmp_path.glob("earlier-*")
    assert [next(Recording(folder).read()).exit_code for folder in (earlier, tmp_path)] == [1, 2]


KINDS = [
    "hello",
    "uncollected",
    "exec",
    "fixture",
    "died",
    "phase",
    "start",
    "end",
    "collecting",
    "collected",
    "configured",
    "coordinating",
    "debugger",
    "exit",
]
HELLO = [1, "hello", 0, {"name": "gw0", "session": 1, "resumable": False, "stack_signal": None}]
messages = st.tuples(
    st.just(1) | any_json, st.sampled_from(KINDS), st.just(0) | any_json, st.lists(any_json, max_size=2)
)


@seeded
@given(st.lists(messages.map(lambda m: json.dumps([*m[:3], *m[3]]).encode()) | st.binary(max_size=20), max_size=6))
def test_any_line_on_the_probes_channel(lines):
    folder = ProbeFolder(may_kill=False)
    runner = ProbedPytest(folder.path, None)
    try:
        with open(os.path.join(folder.path, protocol.CHANNEL), "ab") as channel:
            channel.write(b"\n".join([json.dumps(HELLO).encode(), *lines, b""]))
        updates = list(runner.poll(SimpleNamespace(adopt=lambda pid: False), {}, ""))
    finally:
        runner.close()
        folder.remove()
    assert updates[0].name == "gw0"
    assert all(each.test is None or isinstance(each.test, str) for each in updates if isinstance(each, WorkerInfo))
    assert all(abs(each.time) < 2**63 for each in updates if hasattr(each, "time"))


@seeded
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_times_with_units(hours, minutes, rest):
    assert seconds(f"{hours}h{minutes}m{rest}s") == seconds(str(3600 * hours + 60 * minutes + rest))


@seeded
@given(st.text("0123456789.hms -e\n", max_size=8) | st.text(max_size=8))
def test_any_time_is_positive_or_refused(written):
    try:
        assert 0 < seconds(written) < float("inf")
    except ValueError as error:
        assert "is not a time" in str(error)


@seeded
@given(
    st.lists(st.sampled_from(["\x1b", "[", "]", "31m", "52;c;", "\x07", "\x9b", "c", "\r", "\\"]) | st.text(max_size=2))
)
def test_nothing_but_colour_reaches_a_terminal(pieces):
    assert not {"\x1b", "\x07", "\x9b", "\r"} & set(text.plain("".join(pieces)))
    kept = text.colours_only("".join(pieces))
    assert text.plain(kept) == text.plain("".join(pieces))
    assert all(rest.lstrip("[0123456789;").startswith("m") for rest in kept.split("\x1b")[1:])


FRAGMENTS = [
    "Thread 0x7f (most recent call first):\n", "Current thread 0x1 (most recent call first):\n",
    '  File "', '", line ',
    " in ", "TID ", ":\n", "#0  0x7f ", " - ", "Thread 1 (LWP ", "):\n", " () from ", " () at ", ":", "\n", "    ",
    "12",
    "Fatal Python error: ", "Aborted", "Too many open files", "\x00",
]  # fmt: skip
reports = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join)


@seeded
@given(reports)
def test_any_text_as_stacks_or_last_words(report):
    for parse in (faulthandler.parse_stacks, native.parse_eu_stack, native.parse_gdb):
        assert all(frame.line >= 0 for stack in parse(0, report) for frame in stack.frames)
    summary = crashes.summary("gw0", signal_in(fatal_report(report)), report, None, [], [])
    assert summary.startswith("gw0 died")
    assert "\n" not in summary


registers = st.lists(
    st.sampled_from([0, 1, 9, 128, 2**31, 2**64 - 1]) | st.integers(0, 2**64 - 1), min_size=8, max_size=8
)


@settings(seeded, max_examples=500)
@given(
    st.integers(-1, 450),
    registers,
    st.sampled_from(["", "futex_wait", "do_poll", "hrtimer_nanosleep"]),
    st.text(max_size=3),
)
def test_any_system_call_line(number, values, kernel, junk):
    decoded = syscalls.decode(os.getpid(), " ".join([str(number), *map(hex, values)]) + junk, kernel)
    assert decoded.expires_s is None or decoded.timed


@linux_only
@pytest.mark.parametrize(("call", "arguments"), [("ppoll", [8, 5000]), ("pselect6", [5000, 8]), ("pselect6", [5, 8])])
def test_a_wait_whose_descriptors_cannot_all_be_read_is_unknown(call, arguments):
    (number,) = (number for number, name in syscalls._NAMES.items() if name == call)
    line = " ".join([str(number), *map(hex, arguments + [0] * 6)])
    assert syscalls.decode(os.getpid(), line, "").call is Call.UNKNOWN


@linux_only
def test_a_process_name_with_brackets_and_spaces(project):
    shutil.copy(shutil.which("sh"), project.folder / "a) S 1 (b")
    process = project.start(["./a) S 1 (b", "-c", "sleep 600; true"])
    fields = procfs.stat(f"/proc/{process.pid}")
    assert (fields[procfs.NAME], int(fields[procfs.PARENT])) == ("a) S 1 (b", os.getpid())


@linux_only
@pytest.mark.parametrize("tool", ["eu-stack", "gdb"])
def test_native_stacks_from_each_real_tool(project, monkeypatch, tool):
    program = shutil.which(tool) or pytest.skip(f"needs {tool}")
    monkeypatch.setattr(tools, "find", lambda name: program if name == tool else None)
    traceable = "import signal; from gputop_tests.probe import access; access.allow_tracing(%d); signal.pause()"
    process = project.start([sys.executable, "-c", traceable % os.getpid()])
    functions = lambda: [frame.function for frame in native.read_stacks(process.pid, 60)[0].frames]  # noqa: E731
    wait_for(lambda: "pause" in functions()[0], functions)


@seeded
@given(st.lists(st.tuples(st.booleans(), st.text("abc\u00e9\n", min_size=1, max_size=40)), max_size=8))
def test_a_capture_file_is_followed_through_pytests_truncations(tmp_path_factory, writes):
    with open(tmp_path_factory.getbasetemp() / "capture", "w+b", buffering=0) as file:
        capture = Capture(0)
        capture.adopt(os.dup(file.fileno()))
        for turn, (truncate, printed) in enumerate(writes):
            if truncate:
                file.seek(0), file.truncate()
            file.write(f"{turn}{printed}".encode())
            os.utime(file.fileno(), ns=(turn + 1, turn + 1))
            assert capture.read()[0] == f"{turn}{printed}"
        capture.close()


@pytest.mark.parametrize(
    ("command", "duration_s"),
    [
        ("timeout 90 make", 90),
        ("/usr/bin/timeout -k 5 --signal INT 1.5m sleep 7", 90),
        ("timeout -s 9 -v --kill-after=3 -- 2h make", 7200),
        ("timeout --help", None),
        ("sleep 5 5", None),
    ],
)
def test_the_duration_of_timeout_is_found_among_its_options(command, duration_s):
    assert timers.timeout_in(command.replace(" ", "\0") + "\0") == duration_s


@seeded
@given(st.lists(st.text("-ks0129.mh", max_size=4), max_size=6))
def test_any_arguments_of_timeout_give_a_duration_or_none(words):
    assert (timers.timeout_in("\0".join(["timeout", *words, ""])) or 0) >= 0


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="uses x86-64's call numbers")
@pytest.mark.parametrize(("milliseconds", "timed"), [(9000, True), (0x7FFF0000, False), (0xFFFFFFFE, False)])
def test_a_kfd_waits_timeout_is_in_its_argument(milliseconds, timed):
    argument = ctypes.create_string_buffer(struct.pack("QIIII", 0, 1, 0, milliseconds, 0))
    line = f"16 0x3 0xc0184b0c {ctypes.addressof(argument):#x} 0x0 0x0 0x0 0x7ffc0 0x7f000"
    wait = syscalls.decode(os.getpid(), line, "kfd_wait_on_events")
    assert (wait.call, wait.timed, wait.expires_s is not None) == (Call.GPU, timed, timed)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="uses x86-64's call numbers")
@pytest.mark.parametrize("kernel", ["do_syscall_64", "hrtimer_nanosleep_restart", ""])
def test_a_sleep_that_was_stopped_and_continued_is_still_a_sleep(kernel):
    length = ctypes.create_string_buffer(struct.pack("qq", 5, 0))
    wait = syscalls.decode(
        os.getpid(), f"219 0x0 0x0 {ctypes.addressof(length):#x} 0x0 0x0 0x0 0x7ffc0 0x7f000", kernel
    )
    assert (wait.call, wait.timed, wait.resumed) == (Call.SLEEP, True, True)
