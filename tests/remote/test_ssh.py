"""Headless, against a real sshd."""

import json
import os
import shutil
import signal
import threading

import psutil
import pytest
from harness import PATIENCE_S, PYTEST, linux_only, running, wait_for
from reporting import receiving

from gputop_tests.remote import connection
from gputop_tests.remote.connection import Connection, LinkError, Route

pytestmark = linux_only


def says(project, words, count=1):
    wait_for(lambda: project.read("log.err").count(words) >= count, lambda: f"{words!r} in {project.read('log.err')}")


def agents(project):
    return running("gputop-tests-agent", project.survivors())


def test_a_bare_runner_is_watched_and_its_hang_is_hooked_then_killed(project, suite, runner):
    run = suite.start("-n1", "--junitxml=junit.xml")
    project.write("hook.sh", "cat > hooked.json; test -s out/evidence/*-hang.txt && echo the evidence is here")
    options = ["--on-hang=kill", "--hang-hook=sh hook.sh", "--metrics-file=gputop.prom"]
    with receiving() as receiver:
        monitor = project.start(suite.attach(*runner.options(), *options, f"--webhook={receiver.url}", run.pid))
        assert project.finish(monitor) == 1, project.read("log.err")
        # With so short a patience, the test may count as slow just before it counts as quiet.
    assert [body["type"] for body in receiver.bodies if body["type"] != "slow"] == ["hang", "kill"]
    assert project.finish(run) == 1
    assert ("test_after", "passed") in project.junit()

    (hang,), (kill,) = project.events("hang"), project.events("kill")
    assert (hang["worker"], hang["test"], kill["reason"]) == ("gw0", "test_suite.py::test_stuck", "hang")
    assert project.events("run_start")[0]["out"] == str(project.folder / "out")
    evidence = project.read(f"out/{hang['evidence']}")
    assert 'with open("gate") as gate' in evidence
    assert "the evidence is here" in evidence
    assert json.loads(project.read("hooked.json"))["id"] == hang["id"]
    assert 'type="hang"' in project.read("gputop.prom")
    assert not any(noise in project.read("log.err") for noise in ("\x1b", "Welcome", "motd", "Authorised"))

    wait_for(lambda: not agents(project), "the agent to leave")
    assert runner.cache.stat().st_mode & 0o777 == 0o700
    kept = {path.name.partition("-")[0] for path in runner.cache.iterdir()}
    assert kept - {"watchdog"} == {"gputop_tests", "psutil", "py_spy", "pynvml"}


def test_a_dropped_link_reconnects_alerts_once_and_leaves_the_run_alone(project, suite, runner):
    run = suite.start()
    with receiving() as receiver:
        monitor = project.start(suite.attach(*runner.options(), f"--webhook={receiver.url}", run.pid))
        project.first("hang")
        sent = {path: path.stat().st_ino for path in runner.cache.glob("*/.index")}
        runner.cut()
        says(project, "connection lost")
        wait_for(lambda: not agents(project), "the agent to leave")
        wait_for(lambda: psutil.Process(run.pid).status() == psutil.STATUS_SLEEPING, "the run to be left waiting")

        runner.mend()
        says(project, "]: connected")
        wait_for(lambda: len(list(project.folder.glob("out/evidence/*-hang.txt"))) == 2, "the same verdict again")
        suite.release()
        assert project.finish(run) == 0
        project.finish(monitor)
        assert [body["type"] for body in receiver.bodies].count("hang") == 1
    assert [len(project.events(kind)) for kind in ("run_start", "worker_start", "hang", "run_end")] == [1, 1, 1, 1]
    assert sent
    assert sent == {path: path.stat().st_ino for path in runner.cache.glob("*/.index")}


def test_a_silent_link_goes_stale_and_a_run_that_ended_meanwhile_is_closed(project, suite, runner):
    run = suite.start()
    monitor = project.start(suite.attach(*runner.options(), "--hang-after=1h", "--patience=1h", run.pid))
    project.first("test_start")
    for session in runner.sessions():
        session.suspend()
    says(project, "connection lost: It has stopped answering")
    runner.cut()
    wait_for(lambda: not agents(project), "the agent to leave")
    suite.release()
    assert project.finish(run) == 0
    runner.mend()
    assert project.finish(monitor) == 0
    assert "ended while the connection was down" in project.read("log.err")
    assert project.events()[-1]["type"] == "run_end"


def test_a_run_that_has_a_monitor_is_seen_through_it_across_a_drop(project, suite, runner):
    run = project.watch(*PYTEST, options=["--out=owner", "--patience=2"], log="owner")
    hang = project.first("hang", out="owner")
    monitor = project.start(suite.attach(*runner.options(), hang["pid"]))
    assert project.read(f"out/{project.first('hang')['evidence']}").startswith("gputop-tests: ")
    runner.cut()
    says(project, "connection lost")
    runner.mend()
    says(project, "]: connected")
    suite.release()
    assert project.finish(run) == 0
    project.finish(monitor)
    assert [len(project.events(kind)) for kind in ("run_start", "hang", "run_end")] == [1, 1, 1]
    assert project.read("log.err").count("came first") == 1


def test_leaving_takes_the_agent_along_and_not_the_run_and_a_gone_pid_is_an_error(project, suite, runner):
    run = suite.start()
    monitor = project.start(suite.attach(*runner.options(), run.pid))
    project.first("test_start")
    os.killpg(monitor.pid, signal.SIGINT)
    assert project.finish(monitor) == 130
    wait_for(lambda: not agents(project), "the agent to leave")
    suite.release()
    assert project.finish(run) == 0

    done = project.call(suite.attach(*runner.options(), run.pid))
    assert done.returncode == 2
    assert done.stderr.startswith("gputop-tests: Cannot watch runner: ")
    assert str(run.pid) in done.stderr


@pytest.mark.parametrize(
    ("host", "cause"),
    [("closed", "Connection refused"), ("impostor", "Host key verification failed"), ("stranger", "Host key")],
)
def test_a_wrong_host_is_a_clear_error_and_is_sent_nothing(project, suite, runner, host, cause):
    done = project.call(suite.attach(*runner.options(host), os.getpid()))
    assert done.returncode == 2
    assert done.stderr.startswith(f"gputop-tests: Cannot watch {host}: ")
    assert cause in done.stderr
    assert not runner.cache.exists()


def failure_of(route, script):
    link = Connection(route, False, threading.Event())
    link.send(script)
    with pytest.raises(LinkError) as failure:
        link.expect("anything", PATIENCE_S)
    link.close()
    return failure.value


def test_an_entry_for_a_tunnel_gives_a_shell_and_keeps_its_own_ignore_unknown(runner):
    assert "ssh exited with code 42" in str(failure_of(Route.ssh("tunnel", runner.config), b"exit 42\n"))


def test_an_old_ssh_is_not_given_options_that_it_would_refuse(project, runner, monkeypatch):
    old = f'#!/bin/sh\ncase "$*" in *StdinNull*) exit 255; esac\nexec {shutil.which("ssh")} "$@"'
    monkeypatch.setenv("PATH", str(project.write("old/ssh", old).parent))
    (project.folder / "old/ssh").chmod(0o755)
    monkeypatch.setattr(connection, "_ssh_options", connection._ssh_options.__wrapped__)
    assert "ssh exited with code 42" in str(failure_of(Route.ssh("runner", runner.config), b"exit 42\n"))


def test_too_many_wrong_keys_are_a_refused_login_and_a_closed_port_is_not(runner):
    refusal = failure_of(Route.ssh("crowded", runner.config), b"")
    assert "Too many authentication failures" in str(refusal) and refusal.needs_a_person
    assert not failure_of(Route.ssh("closed", runner.config), b"").needs_a_person


def test_what_the_far_side_prints_reaches_the_terminal_as_plain_text(project, suite):
    project.write("far.sh", r"printf '\033]0;title\007\033[2Jno such\r container\n' >&2; exit 1")
    done = project.call(suite.attach("--exec=sh far.sh"))
    assert done.returncode == 2
    assert done.stderr == "gputop-tests: Cannot watch sh far.sh: sh exited with code 1: no such container.\n"


def test_a_prefix_that_keeps_its_input_or_gives_a_terminal_is_explained(project, suite, runner):
    project.write("deaf.sh", '"$@" </dev/null')
    assert "must pass on its input" in project.call(suite.attach("--exec=sh deaf.sh", os.getpid())).stderr
    with_terminal = f"--exec=ssh -F {runner.config} -tt runner"
    assert "Leave out -t" in project.call(suite.attach(with_terminal, os.getpid())).stderr


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("sudo"), reason="needs sudo, and root to use it unasked")
def test_sudo_starts_the_agent(project, suite, runner):
    # The real sudo, told to keep the cache inside this test's folder.
    wrapper = f'#!/bin/sh\nshift 3; exec {shutil.which("sudo")} -n -- env HOME={runner.home} "$@"\n'
    project.write("ssh/bin/sudo", wrapper).chmod(0o755)
    run = suite.start()
    monitor = project.start(suite.attach(*runner.options(), "--sudo", run.pid))
    project.first("test_start")
    assert "sudo" in [process.name() for process in agents(project)]
    suite.release()
    project.finish(monitor)
    assert project.finish(run) == 0
