"""Which run a PID stands for, discovery, and containers. Discovery runs in a PID namespace of its own."""

import os
import shlex
import shutil
import sys

import psutil
import pytest
from attaching import (
    AS_NOBODY,
    GATED,
    LEAN,
    STUCK,
    UNSHARE,
    XDIST,
    attach,
    needs_ptrace,
    needs_second_user,
    needs_unshare,
    open_gate,
    says,
    workers,
)
from harness import MONITOR, PYTEST, REPOSITORY, linux_only, wait_for
from tmux_window import TmuxWindow

pytestmark = linux_only

ATTACH = shlex.join([*MONITOR, "attach", "--hang-after=2", "--sysfs=sysfs", "--out=out"])
RUN = shlex.join([*PYTEST, *XDIST])


def alone(project, script):
    return project.start([*UNSHARE, "sh", "-c", script], env=LEAN)


def refusal(project, *arguments, prefix=()):
    result = project.call([*prefix, *MONITOR, *arguments])
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("command", ["attach", "dump"])
def test_a_bad_pid_is_named_as_such(project, command):
    ended = project.start(["true"])
    wait_for(lambda: psutil.Process(ended.pid).status() == psutil.STATUS_ZOMBIE)
    assert "has ended" in refusal(project, command, ended.pid)
    assert "There is no process 2147483647" in refusal(project, command, 2**31 - 1)
    assert "not a process id" in refusal(project, command, "pytest")
    # The shell is the monitor's parent.
    assert "cannot watch itself" in refusal(project, command, prefix=["sh", "-c", '"$@" $$; exit $?', "sh"])


def test_bad_options_are_refused_before_anything_is_watched(project):
    run = project.start(["sleep", "600"])
    os.mkfifo(project.folder / "fifo")
    assert "would steal" in refusal(project, "attach", "--log=fifo", run.pid)
    assert "nor the folder" in refusal(project, "attach", "--log=no/such/log", run.pid)
    assert "takes no PID" in refusal(project, "attach", "--all", run.pid)
    assert "--ssh or --exec" in refusal(project, "attach", "--sudo", run.pid)


@needs_unshare
def test_init_is_refused(project):
    assert "init" in refusal(project, "attach", "1", prefix=[*UNSHARE, "sh", "-c", '"$@"; exit $?', "sh"])


@needs_second_user
def test_another_users_process_is_refused(project):
    assert "belongs to root" in refusal(project, "attach", project.start(["sleep", "600"]).pid, prefix=AS_NOBODY)


def test_any_command_can_be_watched_with_a_warning(project):
    run = project.start(["sleep", "600"])
    monitor = attach(project, run.pid, hang_after=600)
    says(project, "No test runner was recognised")
    run.kill()
    assert project.finish(monitor) == 0


@needs_unshare
@needs_ptrace
def test_with_no_run_it_waits_and_takes_the_first_and_not_its_lookalikes(project):
    project.write("test_it.py", STUCK)
    lookalike = shlex.join([sys.executable, "-c", "import time; time.sleep(600)", "-m", "pytest"])
    wait = "until grep -q 'gputop-tests run' log.err; do sleep 0.1; done"
    alone(project, f"{lookalike} & ({wait}; {RUN} -n2) & {ATTACH}")
    assert project.first("hang")["test"] == "test_it.py::test_stuck"
    assert project.first("run_start")["command"][-1] == "-n2"


@needs_unshare
def test_an_old_shell_that_has_just_become_pytest_is_the_run_and_its_fork_is_not(project):
    project.write("pytest", "import os, time\nos.fork() or print(flush=True)\ntime.sleep(600)")
    script = """
        import subprocess, sys
        from gputop_tests.sources.host import discovery
        # Any process that is more than a second old now waits the longest time for its next look.
        discovery._AGAIN_SHARE = 1e9
        steps = f"sleep 1.1; echo; read go; exec {sys.executable} pytest"
        shell = subprocess.Popen(["sh", "-c", steps], stdin=-1, stdout=-1)
        shell.stdout.readline()
        machine = discovery.Discovery()
        assert machine.scan() == []
        shell.stdin.close()
        shell.stdout.readline()
        assert [run.pid for run in machine.scan()] == [shell.pid]
    """
    done = project.call([*UNSHARE, sys.executable, project.write("scan.py", script)])
    assert (done.returncode, done.stderr) == (0, "")


@needs_unshare
def test_headless_lists_several_runs_and_picks_none(project):
    project.write("test_it.py", "import os, time\ndef test_a():\n os.mkdir(f'up-{os.getpid()}')\n time.sleep(600)")
    wait = "until [ $(ls -d up-* 2>/dev/null | wc -l) = 2 ]; do sleep 0.1; done"
    assert project.finish(alone(project, f"{RUN} -k test & {RUN} -k it & {wait}; {ATTACH}; exit $?")) == 2
    assert all(words in project.read("log.err") for words in ("There are 2 test runs", "-k test", "-k it"))


@needs_unshare
@needs_ptrace
def test_all_stays_up_for_each_run_and_joins_one_that_has_an_owner(project):
    project.write("test_it.py", STUCK)
    project.write("test_gated.py", GATED)
    owned = shlex.join([*MONITOR, "run", "--hang-after=600", "--sysfs=sysfs", "--out=owned", "--"])
    daemon = f"{ATTACH} --all --on-hang=kill --metrics-file=all.prom"
    script = f"{daemon} & {RUN} test_it.py; {owned} {RUN} test_gated.py 2>owned.err; echo owned=$?; kill $!; wait $!"
    machine = alone(project, script)
    says(project, "came first")
    wait_for(lambda: (project.folder / "gate").exists() and "gputop_tests_collected{" in project.read("all.prom"))
    open_gate(project)
    assert project.finish(machine) == 0
    assert "owned=0" in project.read("log.out")
    first, second = sorted(f"out/{each.name}" for each in (project.folder / "out").iterdir())
    assert [each["test"] for each in project.events("kill", out=first)] == ["test_it.py::test_stuck"]
    assert project.first("run_start", out=second)["mode"] == "run"


@needs_unshare
@needs_ptrace
@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_the_bare_command_opens_the_run_and_says_what_a_kill_would_do(project):
    project.write("test_it.py", STUCK)
    window = TmuxWindow(project.folder, project.env | LEAN | {"GPUTOP_SYSFS": "sysfs"})
    try:
        script = f"{RUN} >run.out 2>&1 & {shlex.join(MONITOR)}; kill -0 $! && echo still running"
        window.run(*UNSHARE, "sh", "-c", script)
        window.shows("test_stuck", "about to wait")
        window.keys("k")
        window.shows("ends the whole pytest run")
        window.keys("Escape")
        wait_for(lambda: "ends the whole pytest run" not in window.text())
        window.keys("q")
        window.shows("still running", "exit=0")
    finally:
        window.close()


@needs_unshare
@needs_ptrace
def test_a_run_in_a_container_is_watched_from_the_host(project):
    project.write(
        "suite.py",
        """
        import ctypes, pathlib

        def test_stuck():
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)  # again

        def test_after():
            pass
        """,
    )
    (project.folder / "inside").mkdir()
    script = f"mount -t tmpfs none inside && cp suite.py inside/test_it.py && cd inside && {RUN} -n2 >../run.out"
    container = project.start([*UNSHARE, "--net", "sh", "-c", f"{script}; exit $?"], log="run", env=LEAN)
    monitor = attach(project, "--on-hang=kill", container.pid)
    hang = project.first("hang")
    assert (hang["test"], hang["confidence"]) == ("inside/test_it.py::test_stuck", "certain")
    assert hang["place"]["source"].endswith("# again")
    assert {"gw0", "gw1"} <= workers(project).keys()
    assert project.finish(container) == project.finish(monitor) == 1
    assert "1 failed, 1 passed" in project.read("run.out")
    assert "bringing up nodes" in project.output()


@needs_unshare
def test_a_monitor_inside_a_container_stays_the_only_one_to_act(project):
    inner = [*MONITOR, "run", "--sysfs=sysfs", "--out=inner", "--", "sleep", "600"]
    container = project.start([*UNSHARE, "--net", *inner], log="inner")
    project.first("run_start", out="inner")
    attach(project, "--on-hang=kill", container.pid)
    assert project.first("run_start")["readonly"]
    says(project, "cannot be joined")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_systemd_unit_is_valid(project):
    unit = (REPOSITORY / "deploy/gputop-tests.service").read_text()
    project.write("gputop-tests.service", unit.replace("/usr/local/bin/gputop-tests", sys.executable))
    result = project.call(["systemd-analyze", "verify", "./gputop-tests.service"])
    assert result.returncode == 0
    assert "gputop-tests.service" not in result.stderr
