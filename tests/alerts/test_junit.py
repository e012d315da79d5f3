import os
import tracemalloc
import xml.etree.ElementTree as ET

import pytest
from harness import PYTEST
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reporting import HOSTILE, T0, TEST, dump, hostile_run, kill, run_start

from gputop_tests.alerts.junit import split_test_id, write_partial
from gputop_tests.model import events as ev


def ran(test, outcome, detail=None):
    yield ev.TestStart(time=T0, worker="gw1", test=test)
    yield ev.TestEnd(time=T0 + 1, worker="gw1", test=test, outcome=outcome, duration_s=1.0, detail=detail)


def test_results_so_far_and_the_tests_that_were_running(project):
    events = [
        run_start(),
        *ran("t.py::a", "passed"),
        *ran("t.py::b", "failed", "def b():\nE   assert 1 == 2"),
        *ran("t.py::c", "xfailed"),
        *ran("t.py::d", "unknown"),
        ev.TestStart(time=T0 + 10, worker="gw0", test=TEST),
        dump(),
    ]
    write_partial(project.folder / "new/junit.xml", events, "Cancelled.")
    marks = ["passed", "failure", "skipped", "skipped", "error"]
    assert project.junit("new/junit.xml") == list(zip([*"abcd", "test_export[bf16]"], marks, strict=True))
    suite = ET.parse(project.folder / "new/junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    assert suite.find("*/failure").get("message") == "assert 1 == 2"
    assert suite.find("*/error").get("message") == "Cancelled." and "iree_futex_wait" in suite.find("*/error").text


def test_a_run_cut_short_between_tests_is_not_green(project):
    events = [run_start(), *ran("t.py::a", "passed"), dump(test=None, phase="exit")]
    write_partial(project.folder / "junit.xml", events, "The deadline passed.")
    assert project.junit() == [("a", "passed"), ("run", "error")] and "iree_futex_wait" in project.read("junit.xml")


def test_a_test_that_the_deadline_ended_is_the_only_one_blamed(project):
    start, end = ran(TEST, "failed", "The deadline passed.")
    write_partial(
        project.folder / "junit.xml", [start, kill(reason="deadline", worker="gw1"), end], "The deadline passed."
    )
    assert project.junit() == [("test_export[bf16]", "failure")]


def test_names_are_those_that_pytest_gives(project):
    source = "import pytest\nclass TestA:\n @pytest.mark.parametrize('x', ['a::b/c.py[1]'])\n def test_b(self, x): pass"
    project.write("sub/test_x.py", source)
    project.call([*PYTEST, "--junitxml=junit.xml"])
    case = ET.parse(project.folder / "junit.xml").find("*/testcase")
    assert split_test_id("sub/test_x.py::TestA::test_b[a::b/c.py[1]]") == (case.get("classname"), case.get("name"))


@settings(max_examples=50)
@given(text=st.text(st.characters()))
@example(text=HOSTILE + "]]>&#0;")
def test_any_text_gives_valid_xml(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("junit") / "junit.xml"
    write_partial(path, hostile_run(text), text)
    assert [case[0].tag for case in ET.parse(path).iter("testcase")] == ["failure", "error"]


def test_a_failure_half_way_leaves_the_earlier_file(tmp_path):
    def failing():
        yield from ran("t.py::a", "passed")
        raise OSError("the disk went away")

    (tmp_path / "junit.xml").write_text("earlier")
    with pytest.raises(OSError, match="went away"):
        write_partial(tmp_path / "junit.xml", failing(), "Cancelled.")
    assert os.listdir(tmp_path) == ["junit.xml"] and (tmp_path / "junit.xml").read_text() == "earlier"


def test_memory_does_not_grow_with_the_number_of_tests(tmp_path):
    events = (event for n in range(4000) for event in ran(f"t.py::test[{n:01000}]", "passed"))
    tracemalloc.start()
    try:
        write_partial(tmp_path / "junit.xml", events, "Cancelled.")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "junit.xml").stat().st_size / 4
