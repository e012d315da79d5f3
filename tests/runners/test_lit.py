import importlib.util
import sys

import pytest
from harness import linux_only, wait_for
from outside_runs import LIT, lit_suite, results, watch
from saved_logs import explain

pytestmark = [linux_only, pytest.mark.skipif(not importlib.util.find_spec("lit"), reason="needs lit")]

# It would pass if it were asked politely to end.
STUCK = """
import signal, sys, threading
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
open(sys.argv[1], "w").close()
threading.Event().wait()
"""


def test_a_kill_fails_one_test_and_lit_goes_on_under_either_shell(project):
    project.write("stuck.py", STUCK)
    for suite, test_format in (("inner", "ShTest()"), ("outer", "ShTest(True, force_execute_external=True)")):
        lit_suite(project, suite, test_format)
        project.write(f"{suite}/a.test", f"RUN: true\nRUN: {sys.executable} %S/../stuck.py %S/../ready | cat\n")
        project.write(f"{suite}/b.test", "RUN: false\n")
        project.write(f"{suite}/c.test", "RUN: true\n")
    # Both workers get stuck, so the last tests run only if a kill spares them.
    command = [*LIT, "-j2", "--order=lexical", "--xunit-xml-output=junit.xml", "inner", "outer"]
    _, finish = watch(project, "run", command, "ready")
    assert finish() == 1
    assert sorted(kill["test"] for kill in project.events("kill")) == ["inner :: a.test", "outer :: a.test"]
    outcomes = {"a.test": "failed", "b.test": "failed", "c.test": "passed"}
    assert results(project) == [
        (f"{suite} :: {name}", outcomes[name]) for suite in ("inner", "outer") for name in outcomes
    ]
    assert project.junit() == sorted(2 * [("a.test", "failure"), ("b.test", "failure"), ("c.test", "passed")])
    assert project.first("collected")["tests"] == 6
    assert sorted(explain(project.read("log.err"))["tests"]) == ["inner :: a.test", "outer :: a.test"]
    wait_for(lambda: not project.survivors(), project.survivors)


def test_after_an_attach_a_lit_that_does_not_name_its_tests_is_read_from_its_stack(project):
    project.write("stuck.py", STUCK)
    lit_suite(project, "suite", "ShTest()")
    unnamed = f"env -u LIT_CURRENT_TESTCASE {sys.executable}"
    project.write(f"suite/{'deep' * 40}/a.test", f"RUN: {unnamed} %S/../../stuck.py %S/../../ready\n")
    project.write("suite/z.test", "RUN: true\n")
    _, finish = watch(
        project, "attach", [*LIT, "-j1", "--order=lexical", "--xunit-xml-output=junit.xml", "suite"], "ready"
    )
    assert finish() == 1
    assert [kill["test"] for kill in project.events("kill")] == [f"suite/{'deep' * 40}/a.test"]
    assert project.junit() == [("a.test", "failure"), ("z.test", "passed")]


def test_a_daemon_that_holds_a_tests_output_is_ended_in_its_place(project):
    project.write("stuck.py", STUCK)
    lit_suite(project, "suite", "ShTest()")
    project.write("suite/a.test", f"RUN: sh -c '{sys.executable} %S/../stuck.py %S/../ready &'\n")
    _, finish = watch(project, "run", [*LIT, "suite"], "ready", hang_after=2)
    assert finish() == 1
    assert len(project.events("kill")) == 1
    assert "Testing Time" in project.read("log.out")
