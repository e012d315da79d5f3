"""Whatever goes wrong with the monitor, a healthy run finishes as it would have."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from gpu_trees import AmdTree
from harness import MONITOR, PYTEST, linux_only, needs_namespaces, running, wait_for, with_patch, with_py_spy

from gputop_tests.engine.acting import actions
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.stacks import native
from gputop_tests.sources.stacks.tools import StackError

pytestmark = linux_only

GATED = """
    import os, time
    def test_first():
        open("ready", "w").close()
        while not os.path.exists("go"):
            sum(bytes(1_000_000))
            time.sleep(0.01)
    def test_loud(capsys):
        with capsys.disabled():
            print("x" * 3_000_000)
"""
STUCK = "import threading\ndef test_stuck():\n    threading.Event().wait()\ndef test_next(): pass"
JUNIT = [*PYTEST, "--junitxml=junit.xml"]
PASSED = [("test_first", "passed"), ("test_loud", "passed")]


def until_ready(project):
    wait_for((project.folder / "ready").exists, "the first test")


def warnings(project):
    return [line for line in project.read("log.err").split("\n") if "warning" in line and "No GPU" not in line]


def probe_folder(project):
    return Path(psutil.Process(project.first("run_start")["pid"]).environ()["GPUTOP_PROBE"])


def test_the_run_outlives_a_monitor_killed_with_sigkill(project):
    project.write("test_it.py", GATED)
    monitor = project.watch(*JUNIT, options=["--on-hang=kill"])
    project.first("test_start")
    folder = probe_folder(project)
    monitor.kill()
    monitor.wait()
    project.write("go", "")
    wait_for(lambda: not project.survivors(), project.survivors)
    assert project.junit() == PASSED
    assert "2 passed" in project.read("log.out")
    assert project.events()[0]["type"] == "run_start"
    assert not folder.exists()


def test_a_closed_stdout(project):
    project.write("test_it.py", GATED)
    monitor = project.watch(*JUNIT, stdout=subprocess.PIPE)
    monitor.stdout.close()
    project.write("go", "")
    assert project.finish(monitor) == 0
    assert project.junit() == PASSED
    assert len(warnings(project)) == 1


def test_no_standard_streams_at_all(project):
    project.write("test_it.py", GATED)
    project.write("go", "")
    assert project.finish(project.start(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *MONITOR, "run", "--", *JUNIT])) == 0
    assert project.junit() == PASSED


def test_a_reader_that_stalls_is_not_a_hang_and_loses_nothing(project):
    project.write("test_it.py", GATED)
    project.write("go", "")
    monitor = project.watch(*JUNIT, options=["--on-hang=kill"], hang_after=1, stdout=subprocess.PIPE)
    wait_for(lambda: len(project.events("test_start")) == 2, "the loud test")
    seen = project.read("out/samples.jsonl").count('"sample"')
    wait_for(lambda: project.read("out/samples.jsonl").count('"sample"') > seen + 4, "several times --hang-after")
    assert monitor.stdout.read().count(b"x") >= 3_000_000
    assert project.finish(monitor) == 0
    assert project.events("hang", "suspect") == []


def test_a_closed_terminal_under_the_tui(project):
    project.write("test_it.py", GATED)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    monitor = project.start([*MONITOR, "run", "--out=out", "--", *JUNIT], env={"TERM": "xterm"}, **streams)
    os.close(theirs)
    assert os.read(ours, 1)
    until_ready(project)
    os.close(ours)
    monitor.send_signal(signal.SIGHUP)
    project.write("go", "")
    assert project.finish(monitor) == 0
    assert project.junit() == PASSED


def test_a_terminal_that_closes_while_the_tui_loads_is_no_bug(project):
    project.write("test_it.py", GATED)
    patch = """
        import os, sys, time
        from gputop_tests import cli, tui
        show = tui.show
        def late(*arguments, **options):
            while os.isatty(1):
                time.sleep(0.05)
            try:
                show(*arguments, **options)
            finally:
                open("go", "w").close()
        tui.show = late
        sys.exit(cli.main())
    """
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [sys.executable, project.write("late.py", patch), "run", "--out=out", "--", *JUNIT]
    monitor = project.start(command, env={"TERM": "xterm"}, **streams)
    until_ready(project)
    os.close(ours), os.close(theirs)
    assert project.finish(monitor) == 0
    assert project.junit() == PASSED
    assert "internal-error" not in [each["kind"] for each in project.events("warning")]


def test_a_bug_in_the_tui_leaves_the_run_going_headless(project):
    project.write("test_it.py", GATED)
    project.write("go", "")
    patch = (
        "from gputop_tests import tui\nfrom gputop_tests.launch import start\n"
        "start.wants_tui = lambda settings: True\ntui.show = lambda *_, **__: 1 / 0"
    )
    assert project.finish(with_patch(project, patch, "--", *JUNIT)) == 0
    assert "2 passed" in project.read("log.out")
    assert "ZeroDivisionError" in project.read("log.err")


@pytest.mark.parametrize(
    "part",
    [
        "alerts.console.Console.handle",
        "sources.gpus.watcher.GpuWatcher.poll",
        "sources.gpus.watcher.GpuWatcher.__init__",
        "sources.proc.process_table.ProcessTable.refresh",
        "sources.runners.pytest_probe.ProbedPytest.poll",
    ],
)
def test_a_bug_in_any_part_does_not_end_the_tests(project, part):
    project.write("test_it.py", GATED)
    module = f"gputop_tests.{part.rsplit('.', 2)[0]}"
    patch = f"import {module}\ngputop_tests.{part} = lambda *_, **__: 1 / 0"
    monitor = with_patch(project, patch, "--on-hang=kill", "--hang-after=1", "--", *JUNIT)
    until_ready(project)
    wait_for(lambda: "ZeroDivisionError" in project.read("out/events.jsonl") + project.read("log.err"), "the report")
    project.write("go", "")
    assert project.finish(monitor) == (125 if part.endswith("__init__") else 0)
    assert project.junit() == PASSED
    assert "Traceback" not in project.read("log.err")


@pytest.mark.parametrize("behaviour", ["exec sleep 600", "kill -SEGV $$", "echo '[{]'"])
def test_a_broken_py_spy_costs_only_its_stacks(project, behaviour):
    project.write("test_it.py", STUCK)
    assert project.finish(with_py_spy(project, behaviour, "--on-hang=kill", "--hang-after=1", "--", *JUNIT)) == 1
    assert project.junit() == [("test_next", "passed"), ("test_stuck", "failure")]
    assert "threading.Event().wait()" in project.read("junit.xml")
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_tool_that_dies_while_attaching_does_not_leave_its_target_stopped(project, monkeypatch):
    table = ProcessTable(project.start(["sleep", "600"]).pid)
    target = table.tracked[table.root].handle

    def stop_it(*_):
        target.suspend()
        wait_for(lambda: target.status() == psutil.STATUS_STOPPED, "the stop")

    monkeypatch.setattr(native, "read_stacks", stop_it)
    actions.Signaller(table).native_stacks(target)
    wait_for(lambda: target.status() != psutil.STATUS_STOPPED, "it to be resumed")


def test_a_process_outside_the_run_is_neither_signalled_nor_paused(project):
    ours, outsider = (project.start(["sleep", "600"]) for _ in range(2))
    table = ProcessTable(ours.pid)
    table.refresh([outsider.pid])
    signaller, handle = actions.Signaller(table), table.tracked[outsider.pid].handle
    signaller.send(handle, signal.SIGKILL)
    with pytest.raises(StackError):
        signaller.native_stacks(handle)
    outsider.terminate()
    assert outsider.wait() == -signal.SIGTERM


def test_the_gpu_helper_is_replaced_when_it_dies(project):
    tree = AmdTree.build(project.folder / "sysfs")
    project.write("test_it.py", GATED)
    monitor = project.watch(*JUNIT, options=["--on-hang=kill"])
    until_ready(project)
    wait_for(lambda: running("amd", psutil.Process(monitor.pid).children()), "the helper")[0].kill()
    tree.set_load(63)
    wait_for(lambda: '"busy_pct":63' in project.read("out/samples.jsonl"), "a new reading")
    project.write("go", "")
    assert project.finish(monitor) == 0


def test_an_out_folder_that_cannot_be_made(project):
    project.write("test_it.py", STUCK)
    project.write("file", "")
    monitor = project.watch(*JUNIT, options=["--out=file/out", "--on-hang=kill"], hang_after=1)
    assert project.finish(monitor) == 1
    (warning,) = warnings(project)
    assert "Cannot write the recording" in warning
    assert "threading.Event().wait()" in project.read("junit.xml")


@needs_namespaces
def test_a_full_disk(project):
    project.write(
        "test_it.py",
        """
        import subprocess, time, pytest
        def test_fills_the_disk():
            subprocess.run("cat /dev/zero > small/filler", shell=True)
        @pytest.mark.parametrize("turn", range(100))
        def test_many(turn):
            time.sleep(0.04)
        """,
    )
    script = 'mkdir small; mount -t tmpfs -o size=256k small small; GPUTOP_OUT=small/out exec "$@"'
    command = [*MONITOR, "run", "--test-timeout=3", "--on-hang=kill", "--", *JUNIT, "-s"]
    assert project.finish(project.start(["unshare", "-rm", "sh", "-c", script, "sh", *command])) == 0
    assert len(project.junit()) == 101
    assert len(warnings(project)) == 1


@needs_namespaces
def test_a_reused_pid_is_not_signalled(project):
    project.write(
        "reuse.py",
        """
        import signal, subprocess, time
        from gputop_tests.engine.acting import actions
        from gputop_tests.sources.proc.process_table import ProcessTable

        first = subprocess.Popen(["sleep", "600"])
        table = ProcessTable(first.pid)
        handle = table.tracked[first.pid].handle
        first.kill(), first.wait()
        # Start times are counted in ticks of 10 ms.
        time.sleep(0.05)
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(first.pid - 1))
        second = subprocess.Popen(["sleep", "600"])
        assert second.pid == first.pid
        actions.Signaller(table).send(handle, signal.SIGKILL)
        table.refresh()
        assert not table.parents
        second.terminate()
        print(second.wait())
        """,
    )
    done = project.call(["unshare", "-rpf", "--mount-proc", sys.executable, "reuse.py"])
    assert (done.stdout, done.stderr) == (f"{-signal.SIGTERM}\n", "")


@pytest.mark.parametrize("jump_s", [86_400, -86_400])
def test_a_jump_of_the_wall_clock_fires_no_budget(project, jump_s):
    project.write("test_it.py", GATED)
    patch = f"import os, time\nreal = time.time\ntime.time = lambda: real() + {jump_s} * os.path.exists('ready')"
    monitor = with_patch(project, patch, "--on-hang=kill", "--test-timeout=600", "--deadline=600", "--", *JUNIT)

    def samples_since_the_jump():
        samples = map(json.loads, project.read("out/samples.jsonl").split("\n")[:-1])
        return sum(abs(sample["time"] - time.time()) > 3600 for sample in samples)

    wait_for(lambda: samples_since_the_jump() > 2, "ticks after the jump")
    project.write("go", "")
    assert project.finish(monitor) == 0
    assert project.events("hang", "suspect", "kill") == []


def test_processes_that_come_and_go_leave_nothing_in_the_table(project):
    shell = project.start(["sh", "-c", "for n in $(seq 400); do true & sleep 0; done; touch done; exec sleep 600"])
    table = ProcessTable(shell.pid)
    wait_for(lambda: table.refresh() or (project.folder / "done").exists(), "the loop")
    wait_for(lambda: table.refresh() or list(table.tracked) == [shell.pid], lambda: table.tracked)


def test_workers_that_come_and_go_by_the_hundred(project):
    # Real processes on the real channel; starting pytest this often would take minutes.
    project.write(
        "churn.py",
        """
        import os
        from gputop_probe.channel import Channel

        channel = Channel(os.environ["GPUTOP_PROBE"])
        for number in range(400):
            if os.fork() == 0:
                channel.pid = os.getpid()
                channel.send("hello", {"name": f"gw{number}", "session": 1, "resumable": False, "stack_signal": None})
                channel.send("start", f"test_{number}")
                channel.send("end", "passed")
                channel.send("exit")
                os._exit(0)
            os.wait()
        """,
    )
    assert project.finish(project.watch(sys.executable, "churn.py", options=["--on-hang=kill"])) == 0
    assert len(project.events("test_end")) == 400
    assert len(project.events("worker_start")) == len(project.events("worker_end"))
    assert (project.events("crash", "hang"), warnings(project)) == ([], [])


def test_garbled_lines_on_the_probes_channel(project):
    project.write(
        "test_it.py",
        """
        import os, psutil
        def test_garbles():
            with open(psutil.Process().environ()["GPUTOP_PROBE"] + "/channel", "ab") as channel:
                channel.write(b'\\xff\\x00\\n[1,2]\\n{}\\n[%d,"start",1,7]\\n["torn' % os.getpid())
        def test_after():
            pass
        """,
    )
    assert project.finish(project.watch(*PYTEST)) == 0
    assert [each["outcome"] for each in project.events("test_end")] == ["passed", "passed"]
    assert len(warnings(project)) == 1


def test_what_a_run_leaves_is_closed_to_other_users_and_holds_no_locals_or_secrets(project):
    project.write(
        "test_it.py",
        """
        import os, subprocess
        def test_it():
            local = os.environ["API_TOKEN"]
            subprocess.run(["sh", "-c", "kill -STOP $$", local])
        """,
    )
    (project.folder / "out").mkdir(mode=0o755)
    project.watch(*PYTEST, hang_after=1, umask=0, env={"API_TOKEN": "hunter2", "HIP_VISIBLE_DEVICES": "3"})
    evidence = project.read(f"out/{project.first('hang')['evidence']}")
    assert "HIP_VISIBLE_DEVICES=3" in evidence
    assert not [path for path in (project.folder / "out").rglob("*.*") if b"hunter2" in path.read_bytes()]
    made = [*(project.folder / "out").rglob("*"), probe_folder(project)]
    assert len(made) >= 5
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_first_words_that_are_read_before_the_tests_start_is_heard_of_stay_in_its_evidence(project):
    project.write(
        "test_it.py",
        """
        import os, threading, time

        def test_first():
            while not os.path.exists("go"):
                time.sleep(0.01)

        def test_stuck():
            print("first words", flush=True)
            open("printed", "w").close()
            threading.Event().wait()
        """,
    )
    # The worker moves on between the monitor's look at the probe and its read of the output.
    patch = """
import os, time
from gputop_tests.engine.workers.roster import Roster
read_output = Roster.read_output
def late(self, watch):
    if watch.tests.running:
        open("go", "w").close()
        while not os.path.exists("printed"):
            time.sleep(0.01)
    return read_output(self, watch)
Roster.read_output = late
"""
    assert project.finish(with_patch(project, patch, "--on-hang=kill", "--hang-after=1", "--", *PYTEST)) == 1
    assert "Last output\n  first words" in project.read(f"out/{project.first('hang')['evidence']}")
