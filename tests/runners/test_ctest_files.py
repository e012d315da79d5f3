import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.logformats import ctest, gtest, julia
from gputop_tests.model.whole_lines import MAX_LINE, WholeLines
from gputop_tests.sources.runners import ctest_files
from gputop_tests.sources.runners.ctest_files import TestList, commands
from gputop_tests.sources.runners.outside import lines_with


@pytest.fixture
def build(tmp_path):
    (tmp_path / "hal").mkdir()
    (tmp_path / "CTestTestfile.cmake").write_text(
        r"""
        # add_test(commented "/b/suite")
        add_test([=[with (space)]=] "/b/suite" "--say=\"a b\"")
        if(CTEST_CONFIGURATION_TYPE MATCHES "^([Dd][Ee])$")
          ADD_TEST(script "/b/check.sh" 1)
        endif()
        add_test(wrapped "/usr/bin/env" "A=1" "prog" "x")
        add_test(shell "sh" "-c" "exec /b/other 'a b'")
        add_test(gpu0 "/b/same")
        set_tests_properties(gpu0 PROPERTIES LABELS "a;b" ENVIRONMENT "GPU=0;X=y")
        add_test(gpu1 "/b/same")
        set_tests_properties(gpu1 PROPERTIES ENVIRONMENT "GPU=1")
        add_test(twin "/b/twin")
        subdirs("hal" "." "absent")
        """
    )
    (tmp_path / "hal/CTestTestfile.cmake").write_text(
        'add_test(hal/twin "/b/twin")\ninclude("${CMAKE_CURRENT_LIST_DIR}/found.cmake")\ninclude(fifo)'
    )
    (tmp_path / "hal/found.cmake").write_text("add_test([=[A.B]=] /b/suite [==[--gtest_filter=A.B]==])")
    os.mkfifo(tmp_path / "hal/fifo")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "folder", "environment", "names"),
    [
        (["/b/suite", '--say="a b"'], "", {}, {"with (space)"}),
        (["/bin/sh", "-e", "/b/check.sh", "1"], "", {}, {"script"}),
        (["prog", "x"], "", {}, {"wrapped"}),
        (["/b/other", "a b"], "", {}, {"shell"}),
        (["/b/suite", "--gtest_filter=A.B"], "hal", {}, {"A.B"}),
        (["/b/same"], "", {"GPU": "1"}, {"gpu1"}),
        (["/b/twin"], "hal", {}, {"hal/twin"}),
        (["/b/twin"], "elsewhere", {}, {"twin", "hal/twin"}),
        (["/b/suite"], "", {}, set()),
        ([], "", {}, set()),
    ],
)
def test_a_process_is_matched_to_its_test(build, command, folder, environment, names):
    assert TestList(str(build)).names(command, str(build / folder), environment) == names


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOTAL_BYTES", 200), ("MAX_TESTS", 1)])
def test_reading_stops_at_the_limits(build, monkeypatch, limit, value):
    monkeypatch.setattr(ctest_files, limit, value)
    tests = TestList(str(build))
    assert tests.names(["/b/suite", '--say="a b"'], "", {})
    assert not tests.names(["/b/twin"], "", {})


@settings(max_examples=100)
@given(st.lists(st.text(max_size=12), max_size=4), st.text('ab()"[]=\\# \n', max_size=30))
def test_quoted_arguments_survive_whatever_follows(arguments, rubbish):
    quoted = ('"' + each.replace("\\", "\\\\").replace('"', '\\"') + '"' for each in arguments)
    assert next(commands(f"add_test({' '.join(quoted)})\n{rubbish}")) == ("add_test", arguments)
    assert all(isinstance(name, str) for name, _ in commands(rubbish))


@settings(max_examples=100)
@given(st.from_regex(r"[a-z][a-z/#:( ]{0,20}[a-z]", fullmatch=True), st.integers(1, 9999), st.integers(0, 90))
def test_output_gives_back_names_wherever_it_is_cut(name, number, cut):
    text = (
        f"\x1b[1m    Start {number:4}: {name}\r\n 3/12 Test #{number}: {name} ...***Exception: SegFault  1.50 sec\n"
        f"{number}: text[  SKIPPED ] A/B.C/{number} (250 ms)\n{name} ({number}) |  2.25 | 0.1 |\n"
    )
    output = "".join(map(WholeLines().completed_by, (text[:cut], text[cut:])))
    start, result, mark, row = lines_with(("Start", "Test", "SKIPPED", "|"), output)
    assert ctest.started(start) == ctest.Start(number, name)
    assert ctest.result(result) == ctest.Result(number, name, "failed", "Exception: SegFault", 1.5, 3, 12)
    assert gtest.mark(mark) == gtest.Mark(f"A/B.C/{number}", "skipped", 0.25)
    assert julia.row(row) == julia.Row(name, number, "unknown", False, 2.25)


def test_only_the_start_of_an_endless_line_is_kept():
    lines = WholeLines()
    assert lines.completed_by("Start" + "x" * 10**6) + lines.completed_by("x" * 10**6) == ""
    assert [len(line) for line in lines.completed_by("\n").splitlines()] == [MAX_LINE]
