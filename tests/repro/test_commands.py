import io
import subprocess

import pytest
from harness import PYTEST
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.commands.repro.invocation import can_pass, join
from gputop_tests.commands.repro.spot import spot_of
from gputop_tests.commands.repro.stage import PytestCommand, known_options
from gputop_tests.commands.repro.trials import Progress
from gputop_tests.logformats.command_lines import split_at_pytest
from gputop_tests.model import events as ev
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.text import plain

CONFTEST = """
    def pytest_addoption(parser):
        parser.addoption("--device")
        parser.addoption("--with-data", action="store_true")
        parser.addoption("--randomly-dont-reorganize", action="store_true")
"""


def test_options_stay_and_what_names_or_spreads_tests_goes(project):
    project.write("conftest.py", CONFTEST)
    known = known_options(project.call([*PYTEST, "--help"]).stdout)
    args = "--device tests --with-data tests/a.py -xvn4 --dist loadfile -k fast --junitxml r.xml -p no:x --lf b.py"
    command = PytestCommand(("pytest",), tuple(args.split()), "/project", "/project/package")
    assert " ".join(command.options(known, "7")) == (
        "--device tests --with-data -v -k fast -p no:x "
        "-n0 --randomly-dont-reorganize --randomly-seed=7 --rootdir=package"
    )


def test_ids_become_paths_that_cannot_be_taken_for_options():
    command = PytestCommand(("pytest",), (), "/project", "/project")
    assert command.running((), ["-x.py::t", "a/b.py::t[1::2]"]).words == ("pytest", "./-x.py::t", "a/b.py::t[1::2]")
    assert command.running((), ["a.py::t[\0]"]) is None
    assert command.running((), [f"a.py::t[{n}]" for n in range(20_000)]) is None


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("/venv/bin/pytest -q", "/venv/bin/pytest"),
        ("uv run --with pytest python -m pytest -k pytest", "uv run --with pytest python -m pytest"),
        ("mpirun -n 2 pytest-3 -q", "mpirun -n 2 pytest-3"),
        ("mpirun -n 2 python -umpytest -q", "mpirun -n 2 python -umpytest"),
        ("make pytest", None),
        ("ctest -j4", None),
    ],
)
def test_finding_pytest_in_a_command(command, program):
    parts = split_at_pytest(command.split())
    assert (parts and " ".join(parts[0])) == program


@settings(max_examples=30)
@given(st.lists(st.text() | st.sampled_from(["$(id)", "a'b\x1b[2J", "\n", "\udcff", "##["]), min_size=1, max_size=5))
def test_a_shell_reads_back_each_word_and_a_terminal_sees_only_text(words):
    line = join(words)
    assert plain(line) == line and "\n" not in line and "##[" not in line
    if can_pass(words):
        echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
        assert echoed.decode(errors="surrogateescape").split("\0")[:-1] == words


@given(st.text(alphabet=" -=,[]xn\n"), st.lists(st.text(alphabet="-=xnk a", max_size=6), max_size=6))
def test_any_help_text_and_arguments_are_survived(help_text, args):
    known = known_options(help_text + "\n  -x, --exitfirst  Stop\n  -k EXPRESSION  Choose")
    assert known["-x"] is False and known["-k"] is True
    assert "-x" not in PytestCommand(("pytest",), tuple(args), "/", "/").options(known, None)[:1]


def hang(*frames):
    own = tuple(Frame(function, file, line, own=True, source=source) for function, file, line, source in frames)
    fields = {"id": 1, "worker": "main", "pid": 1, "phase": "call", "kind": "", "quiet_s": 1, "summary": ""}
    return ev.Hang(test="t.py::t", confidence="likely", stacks=(StackGroup((), own),), **fields)


def test_the_same_place_survives_an_edit_and_a_move_but_not_another_caller():
    helper = ("wait", "gpu.py", 5, "fence.wait()")
    spot = spot_of(hang(helper, ("t", "tests/t.py", 20, "wait(a)")))
    assert spot.matches(hang(helper, ("t", "/elsewhere/tests/t.py", 23, "wait(a)")))
    assert not spot.matches(hang(helper, ("t", "tests/t.py", 21, "wait(b)")))
    assert not spot.matches(ev.Crash(worker="main", pid=1, test="t.py::t", signal=6, summary=""))


def test_a_ci_service_finds_no_command_in_what_is_shown():
    stream = io.StringIO()
    Progress(stream).say("  ::error::Thread 't' died of ##[error]made up")
    assert "made up" in stream.getvalue()
    assert "##[" not in stream.getvalue() and not stream.getvalue().lstrip().startswith("::")
