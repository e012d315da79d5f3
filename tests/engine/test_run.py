"""To the command and its caller, ``run`` changes nothing."""

import contextlib
import itertools
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from harness import MONITOR, PYTEST, linux_only, wait_for

from gputop_tests.attach.control import OwnerLine
from gputop_tests.attach.ownership import find_owner
from gputop_tests.engine.target import Printout
from gputop_tests.launch.relay import Tail, merged

RUN = [*MONITOR, "run", "--out=out", "--"]
OUTCOMES = """
    import pytest

    @pytest.fixture
    def broken():
        raise OSError("no device")

    def test_passes(): pass
    def test_fails(): assert "actual" == "wanted"
    def test_errors(broken): pass
    def test_skips(): pytest.skip()
    @pytest.mark.xfail
    def test_xfails(): assert False
    @pytest.mark.xfail
    def test_xpasses(): pass
    @pytest.mark.parametrize("name", ["[b]\\u00e9 \\"x\\""])
    def test_odd_id(name): pass
"""
COUNTS_SIGNALS = """
    import os, signal, sys, time
    def note(number, _):
        with open("signals", "a") as file:
            file.write(f"{number} ")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, note)
    def test_it():
        open("ready", "w").close()
        while not os.path.exists("stop"):
            time.sleep(0.02)
"""


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_exit_code_is_the_commands(project, script, code):
    assert project.call([*RUN, "sh", "-c", script]).returncode == code
    assert [(each["v"], each["exit_code"]) for each in project.events("run_end")] == [(1, code)]
    assert project.first("run_start")["command"] == ["sh", "-c", script]


@pytest.mark.parametrize(("program", "code", "words"), [("no-such", 127, "not found"), ("./text", 126, "Permission")])
def test_a_command_that_cannot_start(project, program, code, words):
    project.write("text", "")
    done = project.call([*RUN, program])
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)
    assert words in done.stderr


def test_a_script_without_an_interpreter_line_runs_as_in_a_shell(project):
    project.write("script", "echo $1").chmod(0o755)
    assert project.call([*RUN, "./script", "a b"]).stdout == "a b\n"


def test_output_passes_byte_for_byte_and_input_too(project):
    data = bytes(range(256)) * 20_000
    (project.folder / "data").write_bytes(data)
    with open(project.folder / "data", "rb") as source:
        assert project.finish(project.start([*RUN, "sh", "-c", "cat; printf 'e\\377' >&2"], stdin=source)) == 0
    assert (project.folder / "log.out").read_bytes() == data
    assert b"e\xff" in (project.folder / "log.err").read_bytes()


def test_output_and_errors_keep_their_order_in_one_file(project):
    script = "for n in $(seq 200); do echo out$n; echo err$n >&2; done"
    project.finish(project.start([*RUN, "sh", "-c", script], stderr=subprocess.STDOUT))
    lines = [line for line in project.read("log.out").split("\n") if line.startswith(("out", "err"))]
    assert lines == [f"{stream}{n}" for n in range(1, 201) for stream in ("out", "err")]


def test_errors_are_recorded_after_the_last_full_line_of_output():
    both = merged(Printout("2/3 Passed\n3/3 ...", 0, 18), Printout("Errors\n", 1, 8))
    assert both == Printout("2/3 Passed\nErrors\n3/3 ...", 1, 26)


@pytest.mark.parametrize("reads", [(0, 1, 2), (1, 2), (0, 2), (2,)])
def test_errors_never_split_a_line_of_output_for_the_runners(reads):
    out, err, lines = Tail(), Tail(), ""
    for step, (tail, chunk) in enumerate([(out, b"3/3 ..."), (err, b"Errors\n50%"), (out, b" Passed\n")]):
        tail.add(chunk)
        lines += merged(out.take(99), err.take(99)).lines if step in reads else ""
    assert sorted(lines.splitlines()) == ["3/3 ... Passed", "Errors"]


def test_a_daemon_is_neither_waited_for_nor_harmed(project):
    script = "(until test -e go; do sleep 0.05; done; echo late; touch survived) &"
    assert project.call([*RUN, "sh", "-c", script]).returncode == 0
    project.write("go", "")
    wait_for((project.folder / "survived").exists, "the daemon")
    wait_for(lambda: not project.survivors(), project.survivors)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_test_and_outcome_is_recorded(project, workers):
    project.write("test_it.py", OUTCOMES)
    assert project.finish(project.watch(*PYTEST, f"-n{workers}", "-Werror", options=["--on-hang=kill"])) == 1
    ends = {each["test"].partition("::test_")[2]: each for each in project.events("test_end")}
    assert {name: each["outcome"] for name, each in ends.items()} == {
        "passes": "passed",
        "fails": "failed",
        "errors": "error",
        "skips": "skipped",
        "xfails": "xfailed",
        "xpasses": "xpassed",
        'odd_id[[b]\\xe9 "x"]': "passed",
    }
    assert "wanted" in ends["fails"]["detail"]
    assert {each["worker"] for each in ends.values()} == ({"main"} if workers == "0" else {"gw0", "gw1"})
    assert [each["tests"] for each in project.events("collected")] == [7]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_what_a_running_test_has_printed_is_seen(project, workers):
    project.write("test_it.py", "import time\ndef test_it():\n    print('so far, so good')\n    time.sleep(600)")
    project.watch(*PYTEST, f"-n{workers}", hang_after=600)
    wait_for(lambda: "time.sleep(600)" in project.read("out/samples.jsonl"), "a sampled stack")
    line, seen = OwnerLine(find_owner(project.first("run_start")["pid"]).connection, attended=True), []
    with contextlib.closing(line):
        wait_for(lambda: seen.extend(line.read(0.1)) or "so far, so good" in str(seen), "the captured line")
    assert "so far" not in project.read("log.out") + project.output()


@pytest.mark.parametrize("workers", ["0", "1"])
def test_tests_and_the_pytests_that_they_start_are_left_to_themselves(project, workers):
    project.write("inner/test_inner.py", "def test_inner(): pass")
    project.write(
        "test_it.py",
        """
        import os, subprocess, sys, pytest
        def test_it():
            assert os.environ["PYTHONPATH"] == "mine"
            assert subprocess.run([sys.executable, "-m", "pytest", "inner"]).returncode == 0
            assert pytest.main(["inner"]) == 0
        """,
    )
    assert project.finish(project.watch(*PYTEST, f"-n{workers}", "test_it.py", env={"PYTHONPATH": "mine"})) == 0
    assert [each["test"] for each in project.events("test_start")] == ["test_it.py::test_it"]


def test_pytest_is_found_under_make_with_autoloading_off(project):
    if not shutil.which("make"):
        pytest.skip("needs make")
    project.write("test_it.py", "def test_it(): pass")
    project.write("Makefile", f"all:\n\t{' '.join(PYTEST)} -pxdist -n1\n")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert project.finish(project.watch("make", options=["--on-hang=kill"], hang_after=60, env=env)) == 0
    assert [each["outcome"] for each in project.events("test_end")] == ["passed"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_exactly_once(project, send, number):
    project.write("test_it.py", COUNTS_SIGNALS)
    # With kills possible there are two stand-ins on the way: the keeper and the probe's supervisor.
    monitor = project.watch(*PYTEST, options=["--on-hang=kill"], hang_after=60)
    wait_for((project.folder / "ready").exists, "the test")
    send(monitor.pid, number)
    wait_for(lambda: project.read("signals"), "the signal")
    if number != signal.SIGUSR1:
        project.first("dump")
    # Signals are passed on in order, so once this one is in, a second copy of the first would be too.
    last = signal.SIGINT if number == signal.SIGTERM else signal.SIGTERM
    os.kill(monitor.pid, last)
    wait_for(lambda: str(int(last)) in project.read("signals").split(), "the closing signal")
    project.write("stop", "")
    assert project.finish(monitor) == 0
    assert project.read("signals").split() == [str(int(number)), str(int(last))]


def quiet_seconds(project, status):
    """How long the recording has shown a worker in that status."""
    samples = [json.loads(line) for line in project.read("out/samples.jsonl").split("\n")[:-1]]
    times = [each["time"] for each in samples if any(row["status"] == status for row in each.get("workers", ()))]
    return times[-1] - times[0] if times else 0


@pytest.mark.parametrize("body", ["breakpoint()", "assert False"])
def test_a_debugger_prompt_is_no_hang_and_uses_no_budget(project, body):
    project.write("test_it.py", f"def test_it():\n    {body}\n")
    ours, theirs = pty.openpty()
    options = ["--on-hang=kill", "--test-timeout=2"]
    monitor = project.watch(*PYTEST, "--pdb", options=options, hang_after=1, stdin=theirs)
    wait_for(lambda: quiet_seconds(project, "debugger") > 3, "time at the prompt")
    os.write(ours, b"continue\n")
    assert project.finish(monitor) == (0 if body == "breakpoint()" else 1)
    assert project.events("hang", "suspect", "kill") == []
    os.close(ours), os.close(theirs)


WAITS_FOR_A_FILE = """
    import os, time
    def test_it():
        with open("pid.draft", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid.draft", "pid")
        while not os.path.exists("go"):
            sum(bytes(3_000_000))
"""


@linux_only
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_an_attached_debugger_is_no_hang(project):
    project.write("test_it.py", WAITS_FOR_A_FILE)
    monitor = project.watch(*PYTEST, options=["--on-hang=kill"])
    pid = wait_for(lambda: project.read("pid"), "the test")
    gdb = project.start(["gdb", "-nx", "--readnever", "-p", pid], log="gdb", stdin=subprocess.PIPE)
    wait_for(lambda: quiet_seconds(project, "debugger") > 4 or "ptrace:" in project.read("gdb.err"), "time under gdb")
    if "ptrace:" in project.read("gdb.err"):
        pytest.skip("gdb may not attach here")
    project.write("go", "")
    gdb.communicate(b"detach\nquit\n")
    assert project.finish(monitor) == 0
    assert project.events("hang", "kill") == []


JOB_CONTROL = """
    import os, signal, subprocess, sys
    # A group is only stopped by SIGTSTP while its parent, like a shell, is in the same session.
    job = subprocess.Popen(sys.argv[1:], preexec_fn=os.setpgrp)
    sys.exit(job.wait())
"""


@linux_only
def test_ctrl_z_is_no_hang_and_uses_no_budget(project):
    project.write("test_it.py", WAITS_FOR_A_FILE)
    project.write("shell.py", JOB_CONTROL)
    options = ["--out=out", "--hang-after=2", "--on-hang=kill", "--test-timeout=6"]
    shell = project.start([sys.executable, "shell.py", *MONITOR, "run", *options, "--", *PYTEST, "-n1"])
    worker = psutil.Process(int(wait_for(lambda: project.read("pid"), "the test")))
    os.killpg(os.getpgid(worker.pid), signal.SIGTSTP)
    wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the stop")
    # What is under test is time passing while nothing runs.
    project.call(["sleep", "7"])
    os.killpg(os.getpgid(worker.pid), signal.SIGCONT)
    seen = project.read("out/samples.jsonl").count('"sample"')
    wait_for(lambda: project.read("out/samples.jsonl").count('"sample"') > seen + 1, "the monitor to resume")
    project.write("go", "")
    assert project.finish(shell) == 0
    assert project.events("hang", "kill") == []


@linux_only
def test_a_worker_starved_of_cpu_raises_nothing(project):
    project.write(
        "test_it.py",
        """
        import os, time
        def test_it():
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
            while not os.path.exists("hogged"):
                pass
            os.nice(19)
            end = time.monotonic() + 7
            while time.monotonic() < end:
                pass
        """,
    )
    monitor = project.watch(*PYTEST, options=["--on-hang=kill"])
    cpus = psutil.Process(int(wait_for(lambda: project.read("pid"), "the test"))).cpu_affinity()
    hog = project.start([sys.executable, "-c", "while True: pass"])
    psutil.Process(hog.pid).cpu_affinity(cpus)
    project.write("hogged", "")
    wait_for(lambda: project.events("test_end"), "the test to end")
    hog.kill()
    assert project.finish(monitor) == 0
    assert project.events("hang", "suspect", "kill") == []


@linux_only
def test_a_verdict_is_withdrawn_when_progress_resumes(project):
    project.write("test_it.py", "import os\ndef test_it():\n    os.mkfifo('fifo')\n    open('fifo').read()")
    monitor = project.watch(*PYTEST, hang_after=1, options=["--patience=1"])
    hang = project.first("hang")
    assert "test_it" in project.read(f"out/{hang['evidence']}")
    project.write("fifo", "")
    assert project.finish(monitor) == 0
    assert [each["id"] for each in project.events("cleared")] == [hang["id"]]
    assert project.events("kill") == []


@linux_only
def test_a_write_that_the_monitors_pause_cuts_short_is_not_progress(project):
    project.write(
        "test_it.py",
        """
        import os
        def test_it():
            _, never_read = os.pipe()
            while True:
                os.write(never_read, bytes(1 << 20))
        """,
    )
    project.watch(*PYTEST, hang_after=3)
    hang = project.first("hang")
    wait_for(lambda: "[native]" in project.read(f"out/{hang['evidence']}"), "native stacks")

    def quiet_times():
        return [
            float(each) for each in re.findall(r'test_it",.{0,30}"quiet_s":([\d.]+)', project.read("out/samples.jsonl"))
        ]

    seen = len(quiet_times())
    wait_for(lambda: len(quiet_times()) > seen + 1, "a few more ticks")
    near_the_verdict = list(itertools.dropwhile(lambda quiet_s: quiet_s < 2, quiet_times()))
    assert near_the_verdict == sorted(near_the_verdict)


@linux_only
def test_readonly_never_pauses(project):
    project.write("test_it.py", "import threading\ndef test_it():\n    threading.Event().wait()")
    project.watch(*PYTEST, options=["--readonly"], hang_after=1)
    hang = project.first("hang")
    assert "--readonly forbids the pause" in project.read(f"out/{hang['evidence']}")
    assert not any(frame["native"] for group in hang["stacks"] for frame in group["frames"])


def test_pytest_gputop(project):
    project.write("pyproject.toml", '[tool.pytest.ini_options]\ngputop_test_timeout = "1"\ngputop_out = "out"')
    project.write("test_it.py", "import time\ndef test_slow():\n    time.sleep(600)\ndef test_next(): pass")
    done = project.call([*PYTEST, "--gputop"])
    assert done.returncode == 1
    assert "1 failed, 1 passed" in done.stdout
    assert project.first("kill")["reason"] == "test-timeout"


def test_the_plugin_does_nothing_unless_asked(project):
    project.write(
        "test_it.py",
        """
        import os, sys, pytest
        @pytest.mark.gputop(timeout=1)
        def test_it():
            assert not [name for name in os.environ if name.startswith("GPUTOP")]
            assert "gputop_tests.probe.activation" not in sys.modules
        """,
    )
    assert project.call([*PYTEST, "--strict-markers"]).returncode == 0
    assert not (project.folder / ".gputop").exists()


def test_headless_mode_does_not_import_textual(project):
    imports = project.call([sys.executable, "-Ximporttime", *RUN[1:], "true"]).stderr
    assert "gputop_tests.engine.monitor" in imports
    assert " textual" not in imports
    assert " rich" not in imports


def test_the_demo_ends_its_hang_and_spares_its_slow_tests(project):
    assert project.finish(project.start([*MONITOR, "demo", "--out=out"])) == 1
    assert [(each["test"], each["confidence"]) for each in project.events("hang")] == [
        ("test_export.py::test_export[bf16]", "certain")
    ]
    assert "2 failed, 15 passed, 1 skipped" in project.read("log.out")
