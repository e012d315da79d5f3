import pytest
from saved_logs import NAMES, SERVICES, STUCK, explain, saved, under

EXPECTED = {
    "pytest-dots": ([], "5 of 7 tests finished. It was in tests/test_ring.py, at test 3 of that file"),
    "pytest-quiet": ([], "pytest stopped after 5 results"),
    "pytest-xdist": ([], "5 of 7 tests finished. Dots do not name the test"),
    "pytest-verbose": ([STUCK], "never finished"),
    "pytest-uncaptured": ([STUCK], "never finished"),
    "pytest-interrupted": ([STUCK], "never finished"),
    "pytest-xdist-verbose": ([STUCK], "never finished"),
    "pytest-xdist-crash": ([STUCK], "crashed, in worker gw"),
    "pytest-timeout-signal": ([STUCK], "timed out"),
    "pytest-timeout-thread": (["tests/test_ring.py::test_sum"], "timed out, at tests/test_ring.py:8"),
    "pytest-faulthandler": (["tests/test_ring.py::test_sum"], "lacks the test's class and parameters"),
    "pytest-abort": (["tests/crash.py::test_free"], "crashed, at tests/crash.py:3"),
    "pytest-finished": ([], "Every test that started also finished. 1 test failed: tests/test_alloc.py::test_bad."),
    "unittest": (["tests.cases.Ring.test_b"], "never finished"),
    "ctest-parallel": (["hal/fence test"], "never finished"),
    "ctest-verbose": (["hal/fence test"], "never finished, in gtest case Fence.Waits"),
    "ctest-timeout": (["hal/fence test"], "timed out, in gtest case Fence.Waits"),
    "gtest": (["Sizes/P.Sum/1"], "never finished"),
    "julia": (["device/fence wait"], "never finished, in worker 3"),
    "julia-signalled": (["device/fence wait"], "in worker 3, at /tmp/ring/test/fence.jl:3"),
}
HEADER = "=== test session starts ===\ncollected 4 items\n"


def without(text, part):
    return "".join(line for line in text.splitlines(keepends=True) if part not in line)


@pytest.mark.parametrize("name", NAMES)
def test_a_real_run_is_read_alike_under_every_service(name):
    tests, words = EXPECTED[name]
    for log in (saved(name), *(under(service, saved(name)) for service in SERVICES)):
        answer = explain(log)
        assert answer["tests"] == tests, log
        assert words in answer["summary"], log


@pytest.mark.parametrize("name", ["pytest-verbose", "pytest-xdist-verbose", "ctest-verbose", "gtest", "julia"])
def test_a_log_cut_at_the_top_never_gains_a_test(name):
    log = saved(name)
    (stuck,), _ = EXPECTED[name]
    named_at = log.rindex("\n", 0, log.index(stuck))
    for cut in range(named_at):
        # What is left of this line is exactly what xdist prints when a test begins.
        if not log[:cut].endswith(("PASSED\x1b[0m ", "PASSED\x1b[0m", "FAILED\x1b[0m ", "SKIPPED\x1b[0m ")):
            assert explain(log[cut:])["tests"] == [stuck], log[cut:]


def test_a_dropped_last_line_leaves_the_test_unnamed():
    answer = explain(without(saved("pytest-verbose"), STUCK))
    assert answer["tests"] == []
    assert "The last result was for tests/test_ring.py::TestRing::test_sum[a b]" in answer["summary"]


def test_after_a_finished_file_the_command_says_which_came_next():
    log = "+ pytest tests/test_alloc.py \\\n  tests/test_ring.py\n" + without(saved("pytest-dots"), "test_ring")
    assert "the command names tests/test_ring.py next" in explain(log)["summary"]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("=== test session starts ===\ncollecting ... ", "during collection"),
        (HEADER + "a.py ....   [100%]\n", "after its last test"),
        (HEADER + "a.py .. [ 50%]\n.", "at test 4 of that file"),
        (HEADER + "a.py .R.Fatal error in the driver", "about 2 of 4"),
        (HEADER + "a.py hello\n..waiting\n", "about 2 of 4 tests finished. It was in a.py. "),
        ("=== test session starts ===\ncollected 9 items / 6 deselected / 3 selected\na.py .", "1 of 3"),
        ("........ [ 40%]\n..", "after reaching 40%"),
        ("$ pytest -x -q tests\n..s.", "after 4 results"),
        ("$ make check\n..s.\n", "If its last row of dots is from pytest -q, 4 tests"),
        ("waiting for the database\n.....\n", "shows no tests"),
        ("[ RUN      ] A.B\n[       OK ] A.B (0 ms)\n", "after the case A.B finished"),
        ("  Testing Running tests...\n  From worker 2:\tup\n  From worker 3:\tup\n", "Worker 2 has been silent"),
        ("[41] signal 15: Terminated\nin expression starting at /t/a.jl:9\n", "main process in the expression at /t/a"),
    ],
)
def test_what_can_be_known_is_said_without_a_guess(log, words):
    answer = explain(log)
    assert words in answer["summary"]
    assert answer["tests"] == []


@pytest.mark.parametrize(
    "log",
    [
        "a.py::test_x\na.py::test_y\n\n2 tests collected in 0.01s\n",
        "a.py::test_x\n" + HEADER + "a.py .... [100%]\n=== 4 passed in 0.1s ===\nflaky:\na.py::test_x\n",
        HEADER + "a.py .... [100%]\n=== warnings summary ===\na.py::test_x\n  a.py:1: DeprecationWarning\n",
        HEADER + "a.py::test_x \n--- live log call ---\nERROR    root:a.py:1 no\nPASSED [100%]\n=== 1 passed in 1s ===",
        HEADER + 'a.py .Timeout (0:00:01)!\nThread 0x1:\n  File "/a/test_a.py", line 2 in test_slow\n..',
        "    Start 1: a\n    Test #1: a ....   Passed    0.00 sec\n    Start 1: a\n1/1 Test #1: a ..***Failed 1.0 sec",
    ],
)
def test_a_test_that_is_only_mentioned_or_went_on_is_not_unfinished(log):
    assert explain(log)["tests"] == []


def test_each_run_in_a_log_is_judged_and_running_tests_come_first():
    log = "\n".join(saved(name) for name in ("ctest-timeout", "pytest-abort", "pytest-finished", "pytest-verbose"))
    assert explain(log)["tests"] == [STUCK, "hal/fence test", "tests/crash.py::test_free"]


@pytest.mark.parametrize("status", ["***Exception: SegFault", "Subprocess aborted***Exception:"])
def test_a_crash_under_ctest_is_placed_in_its_case(status):
    summary = explain(saved("ctest-timeout").replace("***Timeout", status))["summary"]
    assert summary.startswith("hal/fence test crashed, in gtest case Fence.Waits.")


def test_a_timed_out_test_is_found_without_the_short_summary():
    answer = explain(without(saved("pytest-timeout-signal"), "FAILED tests/"))
    assert "pytest-timeout ended TestRing.test_sum[c]" in answer["summary"]


def test_a_stack_names_the_test_and_not_its_wrapper_or_helper():
    frames = [("/r/test_a.py", "test_helper"), ("/r/test_a.py", "test_mm"), ("/v/site-packages/t.py", "test_wrapper")]
    stack = "".join(f'  File "{file}", line 3 in {function}\n' for file, function in frames)
    log = HEADER + "test_a.py .Fatal Python error: Segmentation fault\n\nCurrent thread 0x1:\n" + stack
    assert explain(log)["tests"] == ["test_a.py::test_mm"]


def test_gitlab_lines_that_came_in_pieces_are_joined():
    stamp = "2025-03-09T10:00:0{}.000000Z 01O{}"
    pieces = [
        (" ", "=== test session starts ==="),
        (" ", "collected 9 items"),
        (" ", "a.py ."),
        ("+", ".s"),
        ("+", "."),
    ]
    log = "\n".join(stamp.format(second, mark) + text for second, (mark, text) in enumerate(pieces))
    assert "4 of 9 tests finished. It was in a.py, at test 5" in explain(log)["summary"]


def test_a_julia_log_that_lost_its_line_breaks():
    log = saved("julia-signalled").replace("Worker 3 terminated.", "")
    log = log.replace("      From worker 3:\tsubmitting", "\u250c Warning: Test timed out: device/fence wait\n\u2514 @")
    flat = " ".join(line for line in without(log, "started at").splitlines())
    assert explain(flat)["summary"].startswith("device/fence wait timed out, in worker 3, at /tmp/ring/test/fence.jl:3")
