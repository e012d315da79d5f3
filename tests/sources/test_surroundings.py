"""Which sleeping threads are taken for heartbeats, from the source of their frames."""

import os
import textwrap

import pytest

from gputop_tests.model.stacks import Frame
from gputop_tests.sources.stacks.source_code import python_stack


def stack_in(tmp_path, code):
    """The lines that end in ``# here`` are its frames, innermost first."""
    path, text = tmp_path / "code.py", textwrap.dedent(code)
    path.write_text(text)
    lines = [number for number, line in enumerate(text.split("\n"), 1) if line.endswith("# here")]
    return python_stack(os.getpid(), None, "", [Frame("f", str(path), line) for line in lines])


HEARTBEATS = {
    "told to stop": """
        def beat():
            while True:
                if stop.is_set():
                    break
                sleep(1)  # here
            clean_up()
        """,
    "counted, into a log file": """
        def beat():
            with open("log", "w") as log:
                for _ in range(10**6):
                    log.write("alive")
                    sleep(1)  # here
            print("done")
        """,
    "never returns to a caller that would go on": """
        def beat():
            while running:
                sleep(1)  # here
        def main():
            with lock:
                beat()  # here
            clean_up()
        """,
}
WORKERS = {
    "breaks, then goes on": """
        def poll():
            while True:
                if ready():
                    break
                sleep(1)  # here
            barrier.wait()
        """,
    "releases by way of two other functions": """
        def run(self):
            while True:
                sleep(1)  # here
                self.tick()
        def tick(self):
            self.finish() if self.turns > 9 else self.tick()
        def finish(self):
            self.slot.release()
        """,
    "acts as it leaves": """
        def watch():
            while True:
                sleep(1)  # here
                if now() > end:
                    server.close()
                    return
        """,
    "returns to a caller that holds a lock": """
        def poll():
            while not ready():
                sleep(1)  # here
        def main():
            with self.guard:
                poll()  # here
        """,
}


@pytest.mark.parametrize("name", [*HEARTBEATS, *WORKERS])
def test_a_heartbeat_is_told_from_a_thread_that_will_go_on(tmp_path, name):
    assert stack_in(tmp_path, {**HEARTBEATS, **WORKERS}[name]).may_wake == (name in WORKERS)


@pytest.mark.parametrize(("release", "expected"), [("self.done.set", True), ("self.undone.set", False)])
def test_only_a_release_of_the_awaited_object_counts(tmp_path, release, expected):
    assert stack_in(tmp_path, f"later({release})\nself.done.wait()  # here").has_waker == expected
