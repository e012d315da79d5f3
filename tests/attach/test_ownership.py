"""Several monitors on one run."""

import json
import shlex
import signal
import socket
import sys
import time

import pytest
from attaching import (
    AS_NOBODY,
    GATED,
    LEAN,
    STUCK,
    attach,
    needs_ptrace,
    needs_second_user,
    open_gate,
    says,
    start_pytest,
)
from harness import MONITOR, PYTEST, wait_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputop_tests.attach import control, ownership
from gputop_tests.attach.control import OwnerLine
from gputop_tests.attach.local_runs import LocalRuns
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.target import Target
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.settings import Settings

pytestmark = needs_ptrace


@pytest.fixture
def join(project, monkeypatch):
    """Makes a viewer in this process, and gives its feed and a function that waits for an event."""
    monkeypatch.chdir(project.folder)
    opened = []

    def join(pid, **options):
        opened.append(LocalRuns(Settings(sysfs=project.folder / "sysfs", **options), pid))
        feed, seen = opened[-1].feeds()[0], []

        def first(kind):
            return wait_for(lambda: seen.extend(feed.poll()) or next((e for e in seen if isinstance(e, kind)), None))

        return feed, first

    yield join
    for runs in opened:
        runs.close()


@pytest.fixture
def served(project):
    """An owner with no recording, whose engine is this thread."""
    pid, journal, commands = project.start(["sleep", "600"]).pid, Journal(None), []
    control.serve(Target(pid, ("sleep",), ""), journal, commands.append)
    journal.emit(ev.RunStart(command=("sleep",), pid=pid, host="here"))
    yield pid, journal, commands
    journal.close()


def test_a_second_monitor_shows_the_run_from_its_start_and_kills_through_the_owner(project, join):
    project.write("test_it.py", STUCK)
    owner = project.watch(*PYTEST, "-n2", "--junitxml=junit.xml")
    hang = project.first("hang")

    looker, seen = join(hang["pid"], readonly=True)
    assert seen(ev.RunStart).readonly
    looker.send(Command("kill", hang["worker"], hang["test"]))
    wait_for(lambda: any("read-only" in notice.summary for notice in looker.state.notices))
    assert not project.events("kill")

    feed, first = join(hang["pid"])
    assert first(ev.RunStart).mode == "run"
    assert first(ev.TestEnd).outcome == "passed"
    assert first(ev.Hang).summary == hang["summary"]
    feed.send(Command("kill", hang["worker"], hang["test"]))
    assert project.finish(owner) == 1
    assert first(ev.RunEnd).exit_code == 1
    assert [each["reason"] for each in project.events("kill")] == ["user"]
    assert ("test_after", "passed") in project.junit()


def test_a_viewer_keeps_a_copy_leaves_the_acting_to_the_owner_and_takes_over(project):
    run = start_pytest(project)
    owner = attach(project, run.pid)
    hang = project.first("hang")
    viewer = attach(project, "--on-hang=kill", run.pid, out="second", log="second")
    says(project, f"(pid {owner.pid}) came first", "second")
    assert project.first("hang", out="second") == hang
    assert "about to wait" in project.read(f"second/{hang['evidence']}")

    owner.send_signal(signal.SIGSTOP)
    says(project, "does not answer", "second")
    assert run.poll() is None
    owner.kill()
    assert project.finish(run) == -signal.SIGTERM
    assert project.finish(viewer) == 1


def test_a_viewer_with_the_owners_out_folder_leaves_that_recording_alone(project):
    run = start_pytest(project, GATED)
    attach(project, run.pid, hang_after=600)
    project.first("test_start")
    viewer = attach(project, run.pid, log="second")
    says(project, "came first", "second")
    open_gate(project)
    assert project.finish(viewer) == 0
    assert len(project.events("run_start")) == 1
    assert not list(project.folder.glob("out/earlier-*"))


def test_a_late_viewer_gets_the_running_tests_output(served):
    pid, journal, _ = served
    for test in ("passed", "running"):
        journal.emit(ev.TestStart(worker="gw0", test=test))
        journal.emit(ev.Output(worker="gw0", text=f"from {test}\n"))
    line, seen = OwnerLine(ownership.find_owner(pid).connection, attended=True), []
    wait_for(lambda: journal.serve(0) or seen.extend(line.read(0.1)) or any(isinstance(e, ev.Link) for e in seen))
    line.close()
    assert [each.text for each in seen if isinstance(each, ev.Output)] == ["from running\n"]


def test_a_wrapper_is_still_watched_after_a_step_that_had_an_owner(project):
    project.write("test_gated.py", GATED)
    project.write("test_it.py", STUCK)
    step = shlex.join([*MONITOR, "run", "--sysfs=sysfs", "--out=step", "--", *PYTEST, "test_gated.py"])
    wrapper = project.start(["sh", "-c", f"{step}; {shlex.join(PYTEST)} test_it.py; true"], log="run", env=LEAN)
    wait_for((project.folder / "stuck").exists)
    project.first("run_start", out="step")
    attach(project, wrapper.pid)
    says(project, "came first")
    open_gate(project)
    assert project.first("hang")["test"] == "test_it.py::test_stuck"


def test_a_viewer_that_never_reads_is_dropped_and_holds_up_nobody(served):
    pid, journal, _ = served
    stuck = OwnerLine(ownership.find_owner(pid).connection, attended=True)
    wait_for(lambda: journal.serve(0.01) or journal.viewers)
    for number in range(40_000):
        journal.emit(ev.TestStart(worker="gw0", test=f"test_{number}"))
    wait_for(lambda: journal.serve(0.01) or not journal.viewers)
    stuck.close()

    line, events = OwnerLine(ownership.find_owner(pid).connection, attended=False), []
    wait_for(lambda: journal.serve(0.01) or events.extend(line.read(0.01)) or ev.Link in map(type, events))
    assert [each.test for each in events if isinstance(each, ev.TestStart)] == ["test_39999"]


_JUNK = st.binary(max_size=60) | st.dictionaries(
    st.sampled_from(["action", "worker", "test", "attended"]), st.sampled_from(["interrupt", 7, None, [], True])
).map(lambda fields: json.dumps(fields).encode())


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(greets=st.booleans(), junk=st.lists(_JUNK, max_size=3))
def test_junk_reaches_no_engine_and_spoils_nothing_for_the_next_viewer(served, greets, junk):
    pid, journal, commands = served
    with ownership.find_owner(pid).connection as connection:
        connection.sendall(b"\n".join([b'{"attended": true}'] * greets + junk) + b"\n")
    line = OwnerLine(ownership.find_owner(pid).connection, attended=False)
    line.send(Command("focus", "gw0"))
    wait_for(lambda: journal.serve(0) or commands)
    line.close()
    assert [commands.pop() for _ in range(len(commands))] == [Command("focus", "gw0")]


def test_a_viewer_skips_lines_that_are_no_events():
    ours, theirs = socket.socketpair()
    line = OwnerLine(ours, attended=False)
    theirs.sendall(b'\xff\n{"type":"new","time":1}\n{"type":"cleared","time":1,"id":"x"}\n{"type":"cleared","time":1,')
    assert line.read(5) == []
    theirs.sendall(b'"id":4}\n')
    assert line.read(5) == [ev.Cleared(time=1, id=4)]
    theirs.close()
    assert line.read(5) is None


@needs_second_user
def test_another_user_can_neither_read_nor_command(project, served):
    pid, journal, commands = served
    script = """if True:
        import socket, sys
        s = socket.socket(socket.AF_UNIX)
        s.connect("\\0" + sys.argv[1])
        try:
            s.sendall(b'{"attended": true}\\n{"action": "kill", "worker": "main"}\\n')
            print(s.recv(100))
        except ConnectionError:
            print(b"")
    """
    intruder = project.start([*AS_NOBODY, sys.executable, "-c", script, ownership._name(pid)])
    wait_for(lambda: journal.serve(0.01) or intruder.poll() is not None)
    assert project.read("log.out") == "b''\n"
    assert not commands


@needs_second_user
def test_another_user_who_holds_the_name_is_not_believed(project):
    run = start_pytest(project)
    script = "import socket, sys, time; s = socket.socket(socket.AF_UNIX); s.bind('\\0' + sys.argv[1]); s.listen(99)\n"
    script += "print('bound', flush=True); time.sleep(600)"
    project.start([*AS_NOBODY, sys.executable, "-c", script, ownership._name(run.pid)], log="impostor")
    wait_for(lambda: project.read("impostor.out"))
    assert project.finish(attach(project, "--on-hang=kill", run.pid)) == 1
    assert project.events("kill")


@needs_second_user
def test_beside_roots_monitor_the_runs_own_user_only_looks(project):
    run = project.start([*AS_NOBODY, "sleep", "600"])
    attach(project, run.pid, hang_after=600)
    project.first("run_start")
    attach(project, "--deadline=1", run.pid, out="second", log="second", prefix=AS_NOBODY)
    says(project, "cannot be joined", "second")
    started = project.first("run_start", out="second")
    assert started["readonly"]
    says(project, "No test runner", "second")
    assert time.time() > started["time"] + 1
    assert run.poll() is None


def test_dump_asks_the_owner_who_has_watched_for_longer(project):
    run = start_pytest(project)
    attach(project, run.pid, hang_after=3)
    hang = project.first("hang")
    (worker,) = json.loads(project.call([*MONITOR, "dump", "--json", run.pid]).stdout)["workers"]
    assert (worker["status"], worker["confidence"], worker["test"]) == ("hang", "likely", hang["test"])
    assert "user" in [each["reason"] for each in project.events("dump")]
    assert not project.events("cleared")
