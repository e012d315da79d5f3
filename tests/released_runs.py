"""One run of a suite of stuck tests, each let go once it has its verdict. That is far cheaper than a kill apiece."""

import contextlib
import ctypes
import shutil
import signal
import time
from pathlib import Path

from harness import PYTEST, Project, keep_cases, wait_for

SUITES = Path(__file__).with_name("verdicts") / "suites"


@contextlib.contextmanager
def released_run(folder, suite, tests, workers, options=(), linger_s=0.0):
    """Gives the project, and each test's first verdict."""
    project, verdicts, released = Project(folder), {}, set()
    shutil.copy(SUITES / f"{suite}.py", folder / "test_it.py")
    shutil.copy(SUITES / "release.py", folder / "conftest.py")

    def release_the_judged():
        for event in project.events("hang", "suspect"):
            test = event["test"].partition("::")[2]
            verdict = verdicts.setdefault(test, event)
            if test not in released and time.time() > verdict["time"] + linger_s:
                released.add(test)
                # While the main thread is paused for its stack, a plain kill goes to another thread and wakes nothing.
                ctypes.CDLL(None).tgkill(verdict["pid"], verdict["pid"], int(signal.SIGQUIT))
        return released == set(tests)

    try:
        selected = [f"test_it.py::{test}" for test in tests]
        project.watch(*PYTEST, f"-n{workers}", "--dist=worksteal", *selected, options=options)
        wait_for(release_the_judged, lambda: f"verdicts on {set(tests) - released}", timeout_s=300)
        keep_cases(project)
        yield project, verdicts
    finally:
        project.close()
