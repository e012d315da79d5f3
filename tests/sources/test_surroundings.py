"""Which sleeping threads are taken for heartbeats, from the source of their frames."""

import ast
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


POLLS = {
    "in a nested class, beside unindented text": '''
        class Outer:
            class Inner:
                @decorated(
                    1)
                def poll(self):
                    script = """
        def other():
            pass
        """
                    while not ready():
                        sleep(1)  # here
                        self.step()
                @staticmethod
                def step(): done.set()
        ''',
    "in a later branch": """
        try:
            import fast
        except ImportError:
            if broken: pass
            else:
                while not ready():
                    sleep(1)  # here
                    done.set()
        """,
    "at the top of the module": """
        while not ready():
            sleep(1)  # here
            done.set()
        """,
}


@pytest.mark.parametrize("code", POLLS.values(), ids=POLLS)
def test_a_loop_is_found_wherever_it_stands(tmp_path, code):
    stack = stack_in(tmp_path, code)
    assert (stack.loop, stack.may_wake) == ("while not ready()", True)


@pytest.mark.parametrize("code", ["sleep(  # here", "def f():\n    sleep(1) ? 2  # here", "if a:\n    b\n  c  # here"])
def test_code_that_cannot_be_read_may_do_anything(tmp_path, code):
    stack = stack_in(tmp_path, code)
    assert (stack.may_wake, stack.retries) == (True, True)


def test_only_the_functions_in_a_stack_are_parsed_and_none_for_show(tmp_path, monkeypatch):
    path, parsed, parse = tmp_path / "code.py", [], ast.parse
    path.write_text("".join(f"def f{n}():\n    while {n}:\n        sleep({str(tmp_path)!r})\n" for n in range(20)))
    monkeypatch.setattr(ast, "parse", lambda text: parsed.append(text.count("def f")) or parse(text))
    frames = [Frame("f", str(path), line) for line in (6, 30, 60)]

    assert python_stack(os.getpid(), None, "", frames, for_verdict=False).own_frame.source.startswith("sleep(")
    assert parsed == []
    assert python_stack(os.getpid(), None, "", frames).loop == "while 1"
    assert parsed == [1, 1, 1]
