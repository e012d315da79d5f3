import sys

import pytest
from harness import linux_only
from outside_runs import watch

pytestmark = linux_only

SUITE = """
    import functools, pathlib, threading, unittest

    def hang():
        pathlib.Path("ready").touch()
        threading.Event().wait()

    def wrapped(test):
        @functools.wraps(test)
        def wrapper(self):
            return test(self)
        return wrapper

    class Ring(unittest.TestCase):
        def test_a(self):
            pass

        @wrapped
        def test_b(self):
            hang()

    class Fixture(unittest.TestCase):
        def tearDown(self):
            hang()

        def test_c(self):
            pass

    if __name__ == "__main__":
        unittest.main()
"""


@pytest.mark.parametrize(
    ("mode", "arguments", "test", "phase"),
    [
        ("attach", ["test_ring.py", "Ring"], "test_ring.Ring.test_b", "call"),
        ("run", ["-m", "unittest", "test_ring.Fixture"], "test_ring.Fixture.tearDown", "teardown"),
    ],
)
def test_unittest_is_named_from_the_stack(project, mode, arguments, test, phase):
    project.write("test_ring.py", SUITE)
    _, finish = watch(project, mode, [sys.executable, *arguments], "ready", hang_after=4)
    assert finish() != 0
    hang = project.first("hang")
    assert (hang["test"], hang["phase"]) == (test, phase)
