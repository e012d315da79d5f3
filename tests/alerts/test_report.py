import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_nights import Night
from reporting import HOSTILE, T0, TEST, dump, hang, hostile_run, in_browser, kill, run_start

from gputop_tests import cli
from gputop_tests.commands.report import page, text
from gputop_tests.commands.report.digest import Digest
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.stacks import Frame, StackGroup

TIMELINE = """{
  stuck: [box("a.stuck").left - box(".lanes .track").left, box("a.stuck").width]
    .map((x) => x / box(".lanes .track").width),
  plot: box("path.load").width / box(".lanes .track").width,
  clipped: [...page.querySelectorAll(".name")].filter((name) => name.scrollHeight > name.clientHeight).length,
}"""


def record(folder, events):
    folder.mkdir(parents=True, exist_ok=True)
    for name, is_sample in (("events.jsonl", False), ("samples.jsonl", True)):
        kept = [event for event in events if isinstance(event, ev.Sample) == is_sample]
        (folder / name).write_bytes(b"".join(map(codec.encode, kept)))
    return folder


def hung_run():
    """100 s. GPU 0 works for the first 10 s only, and GPU 1 cannot be read."""
    native = (StackGroup(("gw0",), (Frame("found_later", "libhip.so", native=True),)),)
    return [
        run_start(),
        ev.TestStart(time=T0, worker="gw0", test="t.py::before"),
        ev.TestEnd(time=T0 + 10, worker="gw0", test="t.py::before", outcome="passed", duration_s=10.0),
        ev.TestStart(time=T0 + 10, worker="gw0", test=TEST, usual_s=4.0),
        hang(evidence="e.txt"),
        dump(reason="verdict", stacks=native),
        kill(time=T0 + 90),
        ev.TestEnd(time=T0 + 90, worker="gw0", test=TEST, outcome="failed", duration_s=80.0, detail="E  hung"),
        ev.RunEnd(time=T0 + 100, exit_code=1),
        *(
            ev.Sample(time=T0 + at, gpus=(Gpu(0, "W7900", 80 if at <= 10 else 0, 2**30, 2**35), Gpu(1, "W7900")))
            for at in range(0, 101, 5)
        ),
    ]


@pytest.fixture
def report(capsys):
    def report(*arguments):
        code = cli.main(["report", *map(str, arguments)])
        return code, "".join(capsys.readouterr())

    return report


def test_the_summary_has_the_incident_the_slowest_tests_and_idle_gpu_time(tmp_path, report):
    (record(tmp_path, hung_run()) / "e.txt").write_text("evidence")
    code, said = report(tmp_path)
    assert code == 0 and said.startswith("test_export[bf16] hung: pytest -n2\n")
    assert f"1:10  HANG on gw0: {TEST} - killed after 80 s" in said
    assert "found_later" in said and "on this worker: t.py::before" in said and f"Evidence: {tmp_path}/e.txt" in said
    assert re.search(r"80\.0 s  tests/test_flux.*usually 4 s.*\n +10\.0 s  t\.py::before", said)
    assert "90 s of 100 s of measured GPU time was left idle (90%" in said and "GPU 1 W7900: load unknown" in said


def test_the_page_in_a_real_browser(project, report):
    report(record(project.folder / "out", hung_run()), "--html", project.folder / "report.html")
    assert not re.search(r"https?:|src=|@import|url\(", project.read("report.html"))
    drawn = in_browser(project, TIMELINE)
    for words in ("test_export[bf16] hung", "found_later", "t.py::before", "90% of 100 s", "load could not be read"):
        assert words in drawn["text"]
    assert drawn["stuck"] == pytest.approx([0.1, 0.8], abs=0.01) and drawn["plot"] == pytest.approx(1, abs=0.01)
    assert (drawn["overflow"], drawn["deadLinks"], drawn["clipped"]) == ([0, 0], 0, 0)


def test_text_from_the_run_stays_text(project, report):
    folder = record(project.folder / "out", hostile_run(HOSTILE + "w" * 100_000 + HOSTILE))
    code, said = report(folder, "--html", project.folder / "report.html")
    assert code == 0 and not re.search(r"[\x1b\r\0]|^\s*::|##\[", said, re.MULTILINE) and len(said) < 40_000
    drawn = in_browser(project)
    assert '<img src=x id="forged">' in drawn["text"]
    assert (drawn["foreign"], drawn["overflow"]) == (0, [0, 0])


def test_evidence_outside_the_recording_is_not_read(tmp_path):
    (tmp_path / "private").write_text("s3cret")
    assert "s3cret" not in page.render(Digest(record(tmp_path / "out", [run_start(), hang(evidence="../private")])))


def test_a_damaged_recording_opens_as_far_as_it_is_whole_and_says_so(tmp_path, report):
    lines = list(map(codec.encode, hung_run()[:5]))
    far_future = codec.encode(ev.Collected(time=1e308, tests=1))
    (tmp_path / "events.jsonl").write_bytes(b"".join([*lines[:2], b"\xff\0\n", far_future, *lines[2:], b'{"v":1,"ty']))
    code, said = report(tmp_path, "--html", tmp_path / "report.html")
    for flaw in ("2 lines could not be read", "cut off", "has no end"):
        assert flaw in said and flaw in (tmp_path / "report.html").read_text()
    assert code == 0 and "still stuck" in said and f"Tests that never finished\n  {TEST}" in said


@settings(max_examples=100)
@given(data=st.data())
def test_lost_lines_and_absurd_numbers_still_give_a_report(tmp_path_factory, data):
    lines = data.draw(st.lists(st.sampled_from([codec.encode(e) for e in hung_run()[:12] + hostile_run("x")])))
    absurd = st.sampled_from([None, None, None, b":0", b":-1", b":1e308", b":-1e308", b":" + b"9" * 400])
    lines = [re.sub(rb"(?<!\"v\"):[\d.]+", lambda found: data.draw(absurd) or found[0], line) for line in lines[:12]]
    folder = tmp_path_factory.mktemp("out")
    (folder / "events.jsonl").write_bytes(b"".join([codec.encode(ev.Collected(time=T0, tests=1)), *lines]))
    digest = Digest(folder)
    assert "GPUs" in text.render(digest) and page.render(digest).endswith("</html>\n")


def test_a_long_run_gives_a_small_page_that_still_shows_its_one_failure(tmp_path):
    outcomes = ["failed" if n == 4321 else "passed" for n in range(10_000)]
    ends = [
        ev.TestEnd(time=T0 + n, worker="gw0", test=f"t{n}", outcome=o, duration_s=1.0) for n, o in enumerate(outcomes)
    ]
    markup = page.render(Digest(record(tmp_path, [run_start(), *ends])))
    assert len(markup) < 100_000 and re.findall(r'"span failed" title="(\w+)', markup) == ["t4321"]


def test_a_folder_of_recordings_means_the_last_to_start_and_points_to_trends(tmp_path, report):
    record(tmp_path / "b", hung_run())
    later = record(tmp_path / "a", [run_start(time=T0 + 500), ev.RunEnd(time=T0 + 501, exit_code=0)])
    os.utime(later / "events.jsonl", (1, 1))
    said = report(tmp_path)[1]
    assert said.startswith("Passed, no hangs") and f"This is {later}, the newest of 2 recordings." in said
    assert f"gputop-tests trends {tmp_path}\n" in said


def test_a_hang_that_something_else_broke_is_not_denied(tmp_path, report):
    night = Night(0).start("t").verdict("t").end("t", "failed").clear()
    assert report(night.write(tmp_path / "out"))[1].startswith("t hung")


def test_a_slow_notice_is_listed(tmp_path, report):
    slow = ev.Slow(
        worker="main",
        pid=1,
        test="t",
        phase="call",
        running_s=600.0,
        usual_s=None,
        summary="Its time goes to <converge>.",
    )
    folder = Night(0).start("t").wait(600).add(slow).end("t", "passed").write(tmp_path / "out")
    said = report(folder, "--html", tmp_path / "page.html")[1]
    assert "Slow tests\n  10:00  main: t\n      Its time goes to <converge>." in said
    assert "goes to &lt;converge&gt;" in (tmp_path / "page.html").read_text()
    assert json.loads(report("--json", folder)[1])["slow"][0]["running_s"] == 600


def test_a_suspect_that_becomes_a_hang_is_one_incident(tmp_path, report):
    night = Night(0).start("t").wait(60).verdict("t", ev.Suspect).wait(540).verdict("t").kill("t", "hang")
    found = json.loads(report("--json", night.write(tmp_path / "out"))[1])
    assert [(each["type"], each["outcome"]) for each in found["incidents"]] == [("hang", "killed")]


def test_json(tmp_path, capsys):
    record(tmp_path / "only", hung_run())
    assert cli.main(["report", "--json", str(tmp_path)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["recording"], found["exit_code"]) == (str(tmp_path / "only"), 1)
    assert found["outcomes"] == {"passed": 1, "failed": 1} and found["failures"][0]["test"] == TEST
    (incident,) = found["incidents"]
    assert (incident["type"], incident["outcome"], incident["place"]["line"]) == ("hang", "killed", 41)
    assert [(gpu["mean_busy_pct"], gpu["idle_s"]) for gpu in found["gpus"]] == [(8, 90), (None, None)]


def test_a_test_that_ranks_share_counts_once_and_fails_if_any_rank_did(tmp_path, report):
    night = Night(0)
    for test, outcomes in {"a": ("passed", "passed"), "b": ("failed", "passed"), "c": ("failed", "failed")}.items():
        night.start(test, "rank0", "rank1").end(test, outcomes[0], "rank0").end(test, outcomes[1], "rank1")
    said = report(night.write(tmp_path / "out"))[1]
    assert "3 tests done (2 failed, 1 passed)" in said and "Failed tests\n  b\n  c\n\n" in said


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["missing"], "is not a recording"),
        (["empty"], "holds no event"),
        (["out", "--html", "out"], "not a regular file"),
        (["out", "--html", "out/events.jsonl"], "part of the recording"),
    ],
)
def test_bad_input_gets_a_clear_error(tmp_path, monkeypatch, report, arguments, why):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "out", hung_run())
    record(tmp_path / "empty", [])
    code, said = report(*arguments)
    assert code == 2 and why in said
