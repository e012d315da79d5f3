import json
import re
import textwrap

import pytest
from harness import shared_path
from saved_logs import FOLDER, NAMES, SERVICES, STUCK, explain, saved, under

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
    "pytest-finished": ([], "1 test failed: tests/test_alloc.py::test_bad."),
    "unittest": (["tests.cases.Ring.test_b"], "never finished"),
    "ctest-parallel": (["hal/fence test"], "never finished"),
    "ctest-verbose": (["hal/fence test"], "never finished, in gtest case Fence.Waits"),
    "ctest-timeout": (["hal/fence test"], "timed out, in gtest case Fence.Waits"),
    "gtest": (["Sizes/P.Sum/1"], "never finished"),
    "julia": (["device/fence wait"], "never finished, in worker 3"),
    "julia-signalled": (["device/fence wait"], "in worker 3, at /tmp/ring/test/fence.jl:3"),
    "lit": ([], "lit stopped with 2 of 4 tests finished. The last result was for Ring :: bad.mlir."),
    "lit-succinct": ([], "at least 2 of 4 tests finished"),
    "lit-timeout": (["Ring :: fence.mlir"], "timed out"),
    "bazel": (["//hal:fence"], "never finished. Bazel stopped with 2 of 3 tests finished."),
    "bazel-interrupted": (["//hal:fence"], "never finished"),
    "bazel-timeout": (["//hal:fence"], "timed out, in Fence.Waits."),
    "sugar": ([], "5 of 7 tests finished. The last result was for tests/test_ring.py."),
    "sugar-verbose": ([], "5 of 7 tests finished. The last result was for tests/test_ring.py::TestRing.test_sum[a b]."),
    "sugar-xdist": ([], "5 of 7 tests finished"),
    "sugar-faulthandler": (["tests/test_ring.py::test_sum"], "innermost frame is threading.py:327 in wait"),
    "sugar-finished": ([], "pytest printed its totals"),
    "monitor-cancel": ([STUCK], "never finished, at tests/test_ring.py:7. gputop-tests reported HANG on line 12"),
    "monitor-kill": ([STUCK], "was ended by gputop-tests, at tests/test_ring.py:7"),
    "monitor-exit": ([], "The tests were over, but their process never exited."),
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
    for cut in range(0, named_at, 1 + named_at // 800):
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
        (HEADER + "<ok> one\n<ok> two\n", "or a plugin printed the results in a format that explain does not know"),
        ("running 2 tests\ntest ring::sum ... ok\n", "does not know their format, and cannot tell"),
        ("  test_a (m.T) ... ok (0.1s)\n  test_b (m.T) ... skip (0.0s)\n", "stops after m.T.test_b finished"),
        ("-- Testing: 9 tests, 2 workers --\nTesting:  0.. 10..", "before the end of its 9 tests"),
        ("INFO: Found 2 test targets...\n[1 / 9] Compiling a.cc; 90s local\n", "shows no test running"),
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
        "TIMEOUT: //a:b (see /attempt_1.log)\nFLAKY: //a:b (Summary)\n//a:b   FLAKY, failed in 1 out of 2 in 9.0s\n",
        "INFO: Found 1 test target...\n[1 / 2] [Sched] Testing //a:b; 9s\n",
        "gputop-tests: SUSPECT on gw0: a.py::b (spin, pid 4)\ngputop-tests: cleared after 9 s: SUSPECT on gw0: a.py::b",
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


def test_the_shared_logs():
    folder = shared_path("logs")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        answer = explain((folder / name).read_bytes())
        assert answer["tests"] == expected["tests"], name
        assert re.search(expected["says"], answer["summary"]), name


def test_sugar_is_counted_whether_or_not_the_log_keeps_each_redrawn_row():
    raw = (FOLDER / "sugar.log").read_bytes()
    last_states = b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in raw.split(b"\n"))
    for log in (raw, last_states):
        assert "with 5 of 7 tests finished" in explain(log)["summary"]


def test_a_session_that_a_wrapper_has_indented():
    assert explain(textwrap.indent(saved("pytest-verbose"), "    "))["tests"] == [STUCK]


def test_a_run_inside_a_bazel_target_says_where_that_target_was():
    log = saved("bazel-timeout").replace("[ RUN      ] Fence.Waits", saved("pytest-faulthandler"))
    answer = explain(log)
    assert answer["tests"] == ["//hal:fence"]
    assert "in tests/test_ring.py::test_sum, at tests/test_ring.py:8. The dump's innermost" in answer["summary"]


def test_lits_list_of_timeouts_is_enough():
    log = saved("lit-timeout")
    assert explain(log[log.index("Timed Out Tests") :])["tests"] == ["Ring :: fence.mlir"]


@pytest.mark.parametrize("name", ["pytest-timeout-thread", "pytest-faulthandler"])
def test_a_dumps_innermost_frame_is_quoted_with_or_without_a_runner(name):
    log = saved(name)
    assert "innermost frame is threading.py:327 in wait." in explain(log)["summary"]
    bare = explain(log.partition("test_ring.py ..")[2])["summary"]
    assert "is threading.py:327 in wait, called from /tmp/ring/tests/test_ring.py:8 in test_sum" in bare


def test_of_a_crash_the_innermost_frame_is_that_of_the_thread_that_crashed():
    threads = [("Current thread", "/r/io.py", "load"), ("Thread", "/r/test_a.py", "test_mm")]
    stacks = "".join(
        f'{who} 0x1 (most recent call first):\n  File "{f}", line 3 in {name}\n' for who, f, name in threads
    )
    summary = explain(HEADER + "test_a.py .Fatal Python error: Bus error\n" + stacks)["summary"]
    assert summary.startswith("test_a.py::test_mm crashed, at test_a.py:3. The dump's innermost frame is /r/io.py:3")


@pytest.mark.parametrize(
    ("after", "silence_s", "words"),
    [
        ("", 3600, "so it probably never exited"),
        ("[rank0]:[W 1] Warning: destroy_process_group() was not called\n", 3600, "so it probably never exited"),
        ("running 2 tests\ntest ring::sum ... ok\n", 3600, "Either it never exited, or what ran next hung"),
        ("+ cargo test\n", 3600, "does not know their format"),
        ("", 1, "printed its totals"),
    ],
)
def test_a_run_that_finished_is_said_to_linger_only_if_nothing_else_began(after, silence_s, words):
    summary = explain(under("github", saved("pytest-finished") + after, silence_s))["summary"]
    assert words in summary
    assert ("never exited" in summary) == ("never exited" in words)


def test_the_monitors_status_line_names_the_test_that_dots_do_not():
    status = f"gputop-tests: no output for 5 min; 5 of 7 tests done (5 passed); main {STUCK} (5 min, working, CPU 9%)\n"
    answer = explain(under("github", saved("pytest-dots") + "\n" + status * 9, silence_s=1))
    assert answer["tests"] == [STUCK]
    assert [cause["kind"] for cause in answer["causes"]] == ["job-ended"]


def test_the_monitors_closing_summary_is_enough():
    log = saved("monitor-kill")
    assert explain(log[log.index("gputop-tests: 1 hang") :])["summary"].startswith(
        f"{STUCK} was ended by gputop-tests."
    )


@pytest.mark.parametrize("name", ["lit-timeout", "bazel-timeout", "ctest-timeout", "sugar-finished"])
def test_each_runners_own_last_lines_are_known(name):
    assert "does not know" not in explain(saved(name))["summary"]
