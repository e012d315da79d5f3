import json
import os
import re
import subprocess
import sys

import pytest
from harness import PATIENCE_S, REPOSITORY
from reporting import (
    HOSTILE,
    PLACE,
    STACKS,
    T0,
    TEST,
    Run,
    crash,
    dump,
    github_commands,
    hang,
    hostile_run,
    kill,
    run_start,
    suspect,
)
from saved_logs import explain

from gputop_tests.alerts import ci, stderr
from gputop_tests.alerts.console import Console, closing_summary
from gputop_tests.alerts.rerun import rerun_command
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame, StackGroup

END = ev.RunEnd(time=T0 + 100, exit_code=1)


@pytest.fixture
def log(capfd, monkeypatch):
    """Returns what a console prints for these events."""
    for name in ("GITHUB_ACTIONS", "GITHUB_WORKSPACE", "GITHUB_STEP_SUMMARY", "GITLAB_CI", "BUILDKITE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(stderr, "CLOSE_WITHIN_S", PATIENCE_S)

    def log(*events, env=None, **options):
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, str(value))
        Run(Console(Settings(), **options)).emit(*events).close()
        out, err = capfd.readouterr()
        assert out == ""
        return err

    return log


@pytest.fixture
def recording(tmp_path):
    (tmp_path / "events.jsonl").touch()
    (tmp_path / "e.txt").write_text("all the evidence\n" + HOSTILE, errors="replace")
    return str(tmp_path)


def test_a_healthy_run_gets_no_line(log):
    passed = ev.TestEnd(time=T0 + 2, worker="gw0", test=TEST, outcome="passed", duration_s=1.0)
    assert log(run_start(), ev.Sample(time=T0 + 1), passed, ev.RunEnd(time=T0 + 3, exit_code=0)) == ""


def test_a_hang_is_told_once_and_named_again_at_the_end(log):
    told = ev.Telling("futex wait", "", grounds=("No CPU.",))
    facts = ("It hung here last night.", "No CPU.")
    text = log(
        run_start(out="/out"),
        ev.Output(time=T0 + 5, worker="gw0", text="from the test before\n"),
        ev.TestStart(time=T0 + 10, worker="gw0", test=TEST, usual_s=4.0),
        ev.Output(time=T0 + 11, worker="gw0", text="compiling\n\nloading weights\n"),
        hang(time=T0 + 550, remedy="Swap the locks.", chain=("a waits",), facts=facts, evidence="e.txt", telling=told),
        dump(time=T0 + 550, reason="verdict"),
        kill(time=T0 + 551),
        ev.RunEnd(time=T0 + 560, exit_code=1),
    )
    assert text.splitlines() == [
        f"gputop-tests: HANG on gw0: {TEST} (likely, futex, pid 11)",
        "    It has waited on a futex for 60 s.",
        "    To do: Swap the locks.",
        "    Also:  It hung here last night.",
        "    Time:  usually 4 s, now 9 min",
        "    gw0 (pid 11) MainThread: futex wait (innermost call first)",
        "        iree_futex_wait (libiree.so) [native]",
        "      > test_export (tests/test_flux.py:41)",
        "            module.invoke(inputs)",
        "    Last output:",
        "      | compiling",
        "      | loading weights",
        f"    Rerun: pytest '{TEST}'",
        "    Evidence: /out/e.txt",
        f"gputop-tests: killed gw0 (1 process) because it hung: {TEST}",
        "gputop-tests: 1 hang; exit code 1 after 9 min",
        f"    HANG on gw0: {TEST} - killed after 61 s",
        "    Full report: gputop-tests report /out",
    ]


def test_a_suspect_that_gets_worse_is_one_incident_with_one_stack(log):
    python_only = (StackGroup(("gw0",), (PLACE,)),)
    text = log(run_start(), suspect(stacks=python_only), hang(id=2), kill(how="interrupt", pids=()), END)
    assert text.count("module.invoke(inputs)") == 1 and "cleared" not in text and "kill" not in text
    assert "native frames of gw0 (pid 11) MainThread: futex wait, in iree_futex_wait\n" in text
    assert "interrupted the test on gw0 because it hung" in text
    assert "gputop-tests: 1 hang;" in text and "interrupted after 61 s" in text


@pytest.mark.parametrize(("outcome", "word"), [("passed", "cleared"), ("failed", "failed by itself")])
def test_only_a_test_that_recovers_is_called_cleared(log, outcome, word):
    start = ev.TestStart(time=T0, worker="gw0", test=TEST)
    end = ev.TestEnd(time=T0 + 75, worker="gw0", test=TEST, outcome=outcome, duration_s=75)
    text = log(run_start(), start, suspect(), end, ev.Cleared(time=T0 + 75, id=1), END)
    assert text.count(f"{word} after 65 s") == text.count(" after 65 s") == 2


def test_only_the_stacks_that_matter_are_shown(log):
    def other(name, **fields):
        return StackGroup((name,), (Frame("read", "libc.so.6", native=True), Frame("recv", "lib.py", 3)), **fields)

    idle = StackGroup(("an idle child",), (Frame("run", "multiprocessing/process.py"), PLACE))
    text = log(run_start(), hang(stacks=(*STACKS, idle, other("a plugin's"), other("the holder", involved=True))))
    assert "idle" not in text
    assert "the holder" in text and "plugin" not in text and "libc" not in text and "pytest frames" not in text


def test_a_slow_test_is_a_notice_and_no_incident(log):
    about = {"worker": "gw0", "pid": 11, "test": TEST, "phase": "call", "place": PLACE, "stacks": STACKS}
    slow = ev.Slow(running_s=600, usual_s=None, summary="It has run for 10 min.", **about)
    text = log(run_start(), slow, END, env={"GITHUB_ACTIONS": "true"})
    assert text.startswith(f"gputop-tests: SLOW on gw0: {TEST}\n") and text.count("gputop-tests: ") == 1
    assert [(name, message) for name, _, message in github_commands(text)] == [("notice", slow.summary)]


def test_a_retirement_and_a_grave_warning_are_told(log):
    steps = [ev.Ending(worker="gw0", test=TEST, step=step, why="a thread is stuck") for step in ("teardown", "retire")]
    notices = [ev.Notice(kind=kind, summary=kind) for kind in ("gpu-dead", "limit")]
    text = log(run_start(), *steps, *notices, END)
    assert text.startswith("gputop-tests: gw0 makes way for a new process: a thread is stuck\ngputop-tests: warning")
    assert (text.count("gpu-dead"), text.count("limit")) == (2, 1)


@pytest.mark.parametrize(
    ("command", "cwd", "test", "expected"),
    [
        ("pytest -n 4 -kslow tests --dist=load --device hip", "/src", "a.py::t@gpu", "pytest a.py::t --device hip"),
        ("uv run pytest --junitxml j.xml -m gpu", "/src", "a.py::t[a b]", "uv run pytest 'a.py::t[a b]'"),
        ("torchrun --nproc-per-node=2 -m pytest", "/src", "a.py", "torchrun --nproc-per-node=2 -m pytest a.py"),
        ("make check", "/src/sub", "sub/a.py::t", "cd /src/sub && /env/python -m pytest a.py::t"),
        ("pytest --pyargs tests", "/src", "_core/a.py::C::t[1]", "pytest tests -k t --pyargs"),
        ("ctest -j4", "/src", "hal/cts.a+b", r"ctest -j4 -R '^hal/cts\.a\+b$'"),
        ("./run.sh", "/src", "Suite.Case", ""),
    ],
)
def test_the_rerun_command_keeps_the_options_and_drops_the_selection(command, cwd, test, expected):
    words = command.split()
    args = words[words.index("pytest") + 1 :] if "pytest" in words else []
    facts = {"executable": "/env/python", "cwd": cwd, "rootdir": "/src", "args": json.dumps(args)}
    environment = ev.Environment(facts={"pytest": facts | {"targets": '["tests"]'}})
    assert rerun_command(test, Run().emit(run_start(command=tuple(words)), environment).state) == expected


def test_the_summary_after_the_tui_lists_cleared_incidents_last():
    run = Run().emit(run_start())
    assert closing_summary(run.state) == ""
    lines = closing_summary(run.emit(suspect(), ev.Cleared(time=T0 + 75, id=1), crash(), END).state).splitlines()
    assert "1 suspect, 1 crash" in lines[0]
    assert lines[1].endswith("test_sum - died of SIGABRT") and lines[-1].endswith("cleared after 65 s")


def test_a_deep_stack_keeps_the_innermost_call_and_the_test(log):
    frames = (*(Frame(f"layer{depth}", "torch.py", 1) for depth in range(300)), PLACE)
    text = log(run_start(), hang(stacks=(StackGroup(("gw0",), frames),) * 9))
    assert "layer0 " in text and "> test_export" in text and "... 291 more frames" in text
    assert len(text.splitlines()) < 40


def test_a_cancelled_run_says_what_each_worker_was_in(log):
    text = log(
        run_start(), ev.Cancel(time=T0 + 69, signal=15), dump(), dump(worker="gw1", test=None, phase="collection")
    )
    assert "cancelled by SIGTERM" in text
    assert f"gw0 (pid 11) was in {TEST}" in text and "gw1 (pid 11) was in test collection" in text
    assert text.count("iree_futex_wait") == 2 and f"Cut short on gw0: {TEST}" in text


def test_a_timeout_comes_with_its_stack(log):
    text = log(run_start(), dump(reason="test-timeout"), kill(reason="test-timeout"))
    assert text.startswith(f"gputop-tests: TIMEOUT on gw0: {TEST}") and text.count("iree_futex_wait") == 1


def test_a_kill_outside_a_test_says_what_the_worker_was_in(log):
    text = log(run_start(), hang(test=None, phase="exit"), kill(test=None, phase="exit"))
    assert "killed gw0 (1 process) because it hung: shutdown\n" in text
    text = log(run_start(), kill(test=None, phase="collection", reason="user"), END)
    assert "gputop-tests: KILLED on gw0: test collection\n" in text and "no named test" not in text


def test_the_step_summary_gives_each_kill_its_stack_once(log, tmp_path):
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": tmp_path / "summary.md"}
    text = log(run_start(), dump(reason="deadline"), kill(reason="deadline"), END, env=env)
    assert [name for name, _, _ in github_commands(text)] == ["error", "group", "endgroup"]
    summary = (tmp_path / "summary.md").read_text()
    assert (summary.count("<details>"), summary.count("iree_futex_wait")) == (1, 1)


def test_status_lines_come_only_in_silence_and_name_the_longest_tests(log):
    def sample(at):
        workers = tuple(ev.WorkerSample(f"gw{n}", "working", "call", f"t{n}", cpu_pct=99.0) for n in range(5))
        return ev.Sample(time=T0 + at, workers=workers, gpus=(Gpu(0, "a", 97), Gpu(1, "b", None)))

    starts = [ev.TestStart(time=T0 + 5 - n, worker=f"gw{n}", test=f"t{n}") for n in range(5)]
    output = ev.Output(time=T0 + 50, worker=None, text=".")
    captured = ev.Output(time=T0 + 105, worker="gw0", text="nobody sees this")
    lines = log(
        run_start(), sample(0), *starts, output, sample(100), captured, sample(110), sample(169), sample(170)
    ).splitlines()
    assert [line.split(";")[0] for line in lines] == [f"gputop-tests: no output for {t}" for t in ("60 s", "2 min")]
    assert "gw4 t4 (109 s, working, CPU 99%); gw3 t3" in lines[0]
    assert lines[0].endswith("2 more running; GPU at 97%")


def test_a_row_of_dots_is_ended_first_and_hosts_are_named(log):
    text = log(run_start(), ev.Notice(kind="k", summary="Low."), prefix="r7", mid_line=lambda: True)
    assert text == "\ngputop-tests [r7]: warning: Low.\n"


def test_a_link_is_reported_only_when_it_changes(log):
    links = [ev.Link(connected=up, detail="" if up else "timed out") for up in (True, False, False, True)]
    assert log(*links) == "gputop-tests: connection lost: timed out\ngputop-tests: connected\n"


def test_github_gets_an_annotation_folded_evidence_and_a_summary(log, recording, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier\n")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": "/src", "GITHUB_STEP_SUMMARY": summary}
    outside = crash(place=Frame("f", "/usr/lib/x.py", 3))
    verdict = hang(evidence="e.txt", summary="100% stuck")
    text = log(run_start(cwd="/src/pkg", out=recording), verdict, kill(), outside, END, env=env)
    title = "HANG on gw0%3A tests/test_flux.py%3A%3Atest_export[bf16] (likely%2C futex%2C pid 11)"
    first, group, end, second = github_commands(text)
    assert first == ("error", {"file": "pkg/tests/test_flux.py", "line": "41", "title": title}, "100%25 stuck")
    assert (group[0], end[0]) == ("group", "endgroup") and "all the evidence" in text
    assert second[1]["file"] == "pkg/tests/test_ring.py" and "line" not in second[1]
    assert summary.read_text().startswith("earlier\n")
    assert f"<td>HANG</td><td>{TEST}</td>" in summary.read_text() and "iree_futex_wait" in summary.read_text()


def test_github_limits_are_kept(log, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("x" * (ci.MAX_STEP_SUMMARY_BYTES - 500))
    hangs = [hang(id=n, worker=f"gw{n}", summary="y" * 10_000) for n in range(12)]
    text = log(run_start(), *hangs, END, env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": summary})
    messages = [message for name, _, message in github_commands(text) if name == "error"]
    assert len(messages) == 10 and max(map(len, messages)) <= 4096
    assert "12 hangs" in summary.read_text() and summary.stat().st_size <= ci.MAX_STEP_SUMMARY_BYTES


def test_text_from_the_run_gives_github_no_command(log, recording, tmp_path):
    summary = tmp_path / "summary.md"
    *events, end = hostile_run(out=recording)
    text = log(*events, hang(evidence="e.txt"), end, env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": summary})
    names = [name for name, _, _ in github_commands(text)]
    fold = ["group", "endgroup"]
    assert names == ["error", *fold, "error", "warning", *fold, "error", *fold]
    assert "\x1b" not in text and "\r" not in text
    assert "<img" not in summary.read_text() and "&lt;img" in summary.read_text()


def test_gitlab_sections_are_ours_alone(log, recording):
    text = log(run_start(out=recording), hang(evidence="e.txt"), env={"GITLAB_CI": "true"})
    start, end = re.findall(r"\x1b\[0Ksection_(\w+):\d+:([\w.-]+)(\[collapsed=true\])?\r\x1b\[0K", text)
    assert (start[0], end[0], start[1], start[2]) == ("start", "end", end[1], "[collapsed=true]")
    assert text.count("\x1b") == 4 and "all the evidence" in text


def test_buildkite_folds_the_evidence_and_nothing_after_it(log, recording):
    text = log(run_start(out=recording), hang(evidence="e.txt"), env={"BUILDKITE": "true"})
    assert re.findall(r"^(---|\+\+\+|~~~) ", text, re.MULTILINE) == ["---", "+++"]


@pytest.mark.parametrize("reader", ["stopped", "gone"])
def test_a_stderr_that_nobody_reads_holds_up_nothing(reader):
    script = """if True:
        from reporting import *
        from gputop_tests.model.settings import Settings
        from gputop_tests.alerts.console import Console
        Run(Console(Settings())).emit(run_start(), *(hang(id=n) for n in range(3000))).close()
        print("done")"""
    read_end, write_end = os.pipe()
    with open(read_end) as unread, open(write_end) as err:
        if reader == "gone":
            unread.close()
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=REPOSITORY / "tests", stdout=subprocess.PIPE, stderr=err, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout) == (0, b"done\n")


@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_explain_reads_what_the_console_prints(log, how):
    text = log(run_start(out="/out"), suspect(), hang(id=2), kill(how=how), END)
    assert explain(text)["summary"].startswith(f"{TEST} was ended by gputop-tests")
    cut_off = explain(log(run_start(), hang()))
    assert cut_off["tests"] == [TEST] and "at tests/test_flux.py:41" in cut_off["summary"]
    closing = explain(text[text.index("gputop-tests: 1 hang") :])["summary"]
    assert closing.startswith(f"{TEST} was ended by gputop-tests") and "Full report" not in closing
