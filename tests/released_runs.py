"""One run of a suite of stuck tests, each let go once it has its verdict. That is far cheaper than a kill apiece."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

from harness import PYTEST, Project, keep_cases, wait_for

SUITES = Path(__file__).with_name("verdicts") / "suites"
# A signal that comes together with data stays pending in a C read loop, such as communicate's, until another comes.
RESEND_S = 4


@contextlib.contextmanager
def released_run(folder, suite, tests, workers, options=(), linger_s=0.0):
    """Gives the project, and each test's first verdict."""
    project, verdicts, released = Project(folder), {}, {}
    shutil.copy(SUITES / f"{suite}.py", folder / "test_it.py")
    shutil.copy(SUITES / "release.py", folder / "conftest.py")

    def release_the_judged():
        ended = {event["test"] for event in project.events("test_end")}
        for event in project.events("hang", "suspect"):
            test = event["test"].partition("::")[2]
            verdict = verdicts.setdefault(test, event)
            due_at = released[test] + RESEND_S if test in released else verdict["time"] + linger_s
            if time.time() > due_at and not (test in released and event["test"] in ended):
                released[test] = time.time()
                os.kill(verdict["pid"], signal.SIGQUIT)
        return released.keys() == set(tests)

    try:
        selected = [f"test_it.py::{test}" for test in tests]
        project.watch(*PYTEST, f"-n{workers}", "--dist=worksteal", *selected, options=options)
        wait_for(release_the_judged, lambda: f"verdicts on {set(tests) - released.keys()}", timeout_s=300)
        keep_cases(project)
        yield project, verdicts
    finally:
        project.close()
