"""The live environment, command lines and pytest's variable."""

import shutil
import subprocess
import sys
import threading

import pytest
from attaching import needs_ptrace
from harness import wait_for
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.logformats import command_lines
from gputop_tests.sources.proc import live_environment
from gputop_tests.sources.proc.live_environment import LiveEnvironment
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.runners.base import WorkerInfo
from gputop_tests.sources.runners.pytest_live import LivePytest
from gputop_tests.sources.runners.pytest_position import position_in_variable

SETTER = r"""
#include <stdlib.h>
#include <unistd.h>
extern char **environ;
int main(void) { setenv("LATER", "set", 1); return pause() + USES; }
"""


@needs_ptrace
def test_the_environment_is_read_as_it_changes_and_after_an_exec(project):
    script = "import os, sys\nfor line in sys.stdin: exec(line)"
    child = project.start([sys.executable, "-c", script], env={"FIRST": "1"}, stdin=subprocess.PIPE, bufsize=0)
    environment = LiveEnvironment(child.pid)

    def after(line, name):
        child.stdin.write(f"{line}\n".encode())
        return wait_for(lambda: (environment.read(inherited=False) or {}).get(name))

    assert after("os.environ['A'] = 'é=1'", "A") == "é=1"
    assert environment.read()["FIRST"] == "1"
    assert "FIRST" not in environment.read(inherited=False)
    assert len(after("os.environ['B'] = 'x' * 10**5", "B")) == live_environment.MAX_VARIABLE_BYTES - 2
    again = "import os, time; os.environ['C'] = '3'; time.sleep(600)"
    assert after(f"os.execv(sys.executable, [sys.executable, '-c', {again!r}])", "C") == "3"
    child.kill()
    child.wait()
    assert environment.read() is None


@needs_ptrace
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    "flags", ["-DUSES=0", "-DUSES=!environ -no-pie -fno-pie", "-DUSES=!environ -Wl,--hash-style=sysv"]
)
def test_the_symbol_is_found_however_the_program_was_linked(project, flags):
    project.write("setter.c", SETTER)
    assert project.call(["cc", *flags.split(), "setter.c", "-o", "setter"]).returncode == 0
    environment = LiveEnvironment(project.start(["./setter"]).pid)
    (project.folder / "setter").unlink()
    assert wait_for(lambda: environment.read(inherited=False)) == {"LATER": "set"}


@needs_ptrace
@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 40), st.binary(min_size=1, max_size=8)), max_size=6))
def test_memory_that_changes_under_the_reader_never_raises(damage):
    class Damaged(LiveEnvironment):
        reads = 0

        def _bytes(self, at, size):
            data, self.reads = super()._bytes(at, size), self.reads + 1
            noise = dict(damage).get(self.reads)
            return (noise * size)[: len(data)] if noise else data

    assert isinstance(Damaged("self").read(), dict | None)


@needs_ptrace
def test_a_read_that_blocks_holds_up_neither_poll_nor_the_other_processes(project, monkeypatch):
    project.write("pytest", "import os, time\nos.environ['PYTEST_CURRENT_TEST'] = 'a.py::b (call)'\ntime.sleep(600)")
    root = project.start(["sh", "-c", f"{sys.executable} pytest & echo $! > wedged; {sys.executable} pytest & wait"])
    wedged, released = int(wait_for(lambda: project.read("wedged"))), threading.Event()
    read = LiveEnvironment.read
    monkeypatch.setattr(
        LiveEnvironment, "read", lambda it, **how: read(it, **how) if it._pid != wedged or released.wait() else None
    )
    table, runner, claimed = ProcessTable(root.pid), LivePytest(), {}

    def tests():
        table.refresh()
        claimed.update({info.pid: info for info in runner.poll(table, claimed, "") if isinstance(info, WorkerInfo)})
        return {pid == wedged: info.test for pid, info in claimed.items()}

    try:
        wait_for(lambda: tests() == {True: None, False: "a.py::b"})
    finally:
        released.set()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/venv/bin/python3.12 /venv/bin/pytest -n4", True),
        ("python -X dev -W error -um pytest", True),
        ("python -mpytest", True),
        ("python -m coverage run -m pytest", True),
        ("python /usr/bin/pytest-3", True),
        ("python -m pip install pytest", False),
        ("python -c pass pytest", False),
        ("python -m gputop_tests run -- pytest", False),
        ("vim pytest", False),
    ],
)
def test_pytest_is_told_from_commands_that_mention_it(command, expected):
    assert command_lines.is_pytest(command.split()) is expected


@pytest.mark.parametrize(
    ("options", "words"),
    [("", "goes on"), ("--dist loadfile", "same test again"), ("-x", "ends there"), ("--max-worker-restart=0", "ends")],
)
def test_what_follows_a_kill_depends_on_the_options(options, words):
    assert words in command_lines.after_a_worker_dies(["pytest", "-n2", *options.split()])


@given(
    st.lists(st.sampled_from(["python", "-m", "-c", "-X", "-", "", "[pytest-xdist", "running]"]) | st.text(max_size=9))
)
def test_any_command_line_is_taken(command):
    assert not command_lines.is_pytest(command) or "pytest" in "".join(command)
    assert command_lines.titled_test(command) is None or command_lines.is_xdist_worker(command)


@given(st.text(min_size=1), st.sampled_from(["setup", "call", "teardown"]))
def test_any_id_comes_back_from_the_variable(test, phase):
    position = position_in_variable(f"{test} ({phase})")
    assert (position.test, position.phase) == (test, phase)
