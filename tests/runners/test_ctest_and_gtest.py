import shutil
import subprocess
import sys

import pytest
from harness import linux_only, wait_for
from outside_runs import LIT, MODES, lit_suite, results, watch

# One group, so that the suite is compiled once.
pytestmark = [linux_only, pytest.mark.xdist_group("gtest")]

SUITE = """
#include <gtest/gtest.h>
#include <condition_variable>
#include <fstream>
#include <unistd.h>

// On a busy machine, the monitor starts seconds after its command.
void sleep_in_its_sight(int seconds) {
  while (access("out/events.jsonl", F_OK) && access("../out/events.jsonl", F_OK)) usleep(50000);
  sleep(seconds);
}

TEST(Ring, Fast) {}
TEST(Ring, Slow) { sleep_in_its_sight(5); }
TEST(Ring, Fails) { FAIL(); }
TEST(Ring, Aborts) { sleep_in_its_sight(3); abort(); }
void join_listener() { std::mutex mutex; mutex.lock(); mutex.lock(); }
TEST(Runtime, Starts) { sleep_in_its_sight(2); atexit(join_listener); }

class Fence : public testing::TestWithParam<int> {};
TEST_P(Fence, Waits) {
  std::mutex mutex;
  std::condition_variable signalled;
  std::unique_lock<std::mutex> lock(mutex);
  puts("submitted");
  std::ofstream("ready").close();
  signalled.wait(lock, [] { return false; });
}
INSTANTIATE_TEST_SUITE_P(Queues, Fence, testing::Values(0));
"""
CASE = "Queues/Fence.Waits/0"


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gtest")
    (folder / "suite.cc").write_text(SUITE)
    command = ["c++", "suite.cc", "-o", "suite", "-lgtest", "-lgtest_main", "-pthread"]
    if not shutil.which("c++") or subprocess.run(command, cwd=folder, capture_output=True).returncode:
        pytest.skip("needs a C++ compiler and gtest (Debian: g++ libgtest-dev)")
    return folder / "suite"


def configure(project, tests):
    if not shutil.which("ctest"):
        pytest.skip("needs cmake")
    added = "".join(f"add_test(NAME {name} COMMAND {command})\n" for name, command in tests.items())
    project.write("CMakeLists.txt", f"cmake_minimum_required(VERSION 3.19)\nproject(p NONE)\nenable_testing()\n{added}")
    assert project.call(["cmake", "-S", ".", "-B", "build"]).returncode == 0
    return ["ctest", "--test-dir", "build"]


def test_results_that_are_still_in_the_pipe_when_ctest_exits_are_recorded(project):
    until_named = "until grep -q 'test_start.,' ../out/events.jsonl; do sleep 0.05; done"
    ctest = configure(project, {"slow": f'sh -c "{until_named}"', "last": "true"})
    # The relay naps after every chunk, while ticks come quickly.
    project.write(
        "napping.py",
        """
        import sys
        from gputop_tests.cli import main
        from gputop_tests.launch import relay
        relay._SMALL_BYTES, relay._GATHER_S, relay._CATCH_UP_S = 1 << 20, 1.5, 60
        sys.exit(main())
        """,
    )
    wrapper = ["sh", "-c", '"$@"; until grep -q \'worker_end",.*"ctest"\' out/events.jsonl; do sleep 0.05; done', "sh"]
    options = ["--hang-after=2", "--sysfs=sysfs", "--out=out"]
    assert project.finish(project.start([sys.executable, "napping.py", "run", *options, "--", *wrapper, *ctest])) == 0
    assert results(project) == [("last", "passed"), ("slow", "passed")]


@pytest.mark.parametrize(("mode", "jobs"), [("run", "-j1"), ("attach", "-j2")])
def test_ctest_fails_the_hung_test_and_goes_on(project, suite, mode, jobs):
    ctest = configure(
        project,
        {
            "before": f"{suite} --gtest_filter=Ring.Fast",
            "hal/fence": f"{suite} --gtest_filter=Ring.Fast:*Fence*",
            "after": f"{suite} --gtest_filter=Ring.{'Slow' if jobs == '-j2' else 'Fast'} --gtest_brief=1",
        },
    )
    _, finish = watch(project, mode, [*ctest, jobs], "build/ready")
    assert finish() == 8
    (hang,) = project.events("hang", "suspect")
    assert (hang["type"], hang["test"]) == ("hang", f"hal/fence::{CASE}")
    assert [kill["worker"] for kill in project.events("kill")] == [hang["worker"]]
    assert "1 tests failed out of 3" in project.read("log.out")
    assert project.events("crash") == []
    if mode == "run":
        outcomes = [(test.partition("::")[0], outcome) for test, outcome in results(project)]
        assert outcomes == [("after", "passed"), ("before", "passed"), ("hal/fence", "failed")]
    if shutil.which("eu-stack") or shutil.which("gdb"):
        assert "Fence_Waits_Test::TestBody" in project.read(f"out/{hang['evidence']}")


def test_a_test_behind_a_script_is_named_with_its_case(project, suite):
    project.write("run.sh", f"#!/bin/sh\nexec sh -c '{suite} --gtest_filter=*Fence*; exit $?'\n").chmod(0o755)
    ctest = configure(project, {"scripted": project.folder / "run.sh"})
    assert project.finish(project.watch(*ctest, options=["--on-hang=kill"], hang_after=4)) == 8
    assert project.first("hang")["test"] == f"scripted::{CASE}"
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_ctest_run_without_hangs_is_recorded_and_left_alone(project, suite):
    cases = {name.lower(): f"{suite} --gtest_filter=Ring.{name}" for name in ("Fast", "Slow", "Fails", "Aborts")}
    assert project.finish(project.watch(*configure(project, cases), "-j4", options=["--on-hang=kill"])) == 8
    assert project.events("hang", "suspect", "kill") == []
    outcomes = [(test.partition("::")[0], outcome) for test, outcome in results(project)]
    assert outcomes == [("aborts", "failed"), ("fails", "failed"), ("fast", "passed"), ("slow", "passed")]
    assert [(crash["test"].partition("::")[0], crash["signal"]) for crash in project.events("crash")] == [("aborts", 6)]
    assert project.first("collected")["tests"] == 4
    assert project.read("build/Testing/Temporary/LastTest.log").count("<end of output>") == 4


@pytest.mark.parametrize("mode", MODES)
def test_a_bare_gtest_binary_without_symbols(project, suite, mode):
    subprocess.run(["strip", "-o", project.folder / "suite", suite], check=True)
    _, finish = watch(project, mode, ["./suite", "--gtest_filter=Ring.Fast:*Fence*"], "ready")
    assert finish() != 0
    assert project.first("hang")["test"] == CASE
    assert results(project) == [(CASE, "failed"), ("Ring.Fast", "passed")][: 2 if mode == "run" else 1]


def test_a_binary_that_hangs_on_the_way_out(project, suite):
    assert project.finish(project.watch(suite, "--gtest_filter=Runtime.Starts", options=["--on-hang=kill"])) != 0
    summary = project.first("hang")["summary"]
    assert "in join_listener" in summary
    assert "cases have passed" in summary


def test_a_healthy_gtest_binary_is_left_alone(project, suite):
    assert project.finish(project.watch(suite, "--gtest_filter=Ring.Fast:Ring.Slow", options=["--on-hang=kill"])) == 0
    assert project.events("hang", "suspect", "kill", "crash") == []
    assert results(project) == [("Ring.Fast", "passed"), ("Ring.Slow", "passed")]


def test_under_lit_a_googletest_suite_names_its_case(project, suite):
    pytest.importorskip("lit")
    lit_suite(project, "unit", 'GoogleTest(".", "Tests")\n        config.environment["GTEST_FILTER"] = "*Waits*"')
    shutil.copy(suite, project.folder / "unit/HalTests")
    _, finish = watch(project, "run", [*LIT, "--no-gtest-sharding", "unit"], "ready")
    assert finish() == 1
    assert [kill["test"] for kill in project.events("kill")] == [f"HalTests::{CASE}"]
    assert "Failed Tests (1)" in project.read("log.out")
