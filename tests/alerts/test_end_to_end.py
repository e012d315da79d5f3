"""The reporters behind the real command, watching real pytest runs."""

import json
import signal
import subprocess

from harness import MONITOR, PYTEST, linux_only, wait_for
from reporting import dead_url, github_commands, program, receiving

pytestmark = linux_only

HANGS = """\
    import threading

    def test_before():
        pass

    def test_stuck():
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()

    def test_after():
        pass
"""
STUCK = "test_a.py::test_stuck"
HOOK = """\
    import json, sys, psutil
    event = json.load(sys.stdin)
    print("the hook saw", event["test"], psutil.Process(event["pid"]).status())
"""


def recorded_text(project):
    return "".join(path.read_text(errors="replace") for path in (project.folder / "out").rglob("*") if path.is_file())


def test_a_hang_reaches_the_hook_the_webhook_github_and_the_report_though_a_receiver_never_answers(project):
    project.write("test_a.py", HANGS)
    project.write("hook.py", HOOK)
    env = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(project.folder), "GITHUB_STEP_SUMMARY": "summary.md"}
    with receiving() as receiver, receiving() as mute:
        mute.answering.clear()
        options = ["--on-hang=kill", "--hang-hook=python hook.py", f"--webhook={receiver.url}", f"--webhook={mute.url}"]
        assert project.finish(project.watch(*PYTEST, "-n1", options=options, env=env)) == 1

    assert [(body["type"], body["test"]) for body in receiver.bodies] == [("hang", STUCK), ("kill", STUCK)]
    assert f"the hook saw {STUCK} sleeping" in project.read(f"out/{project.first('hang')['evidence']}")

    log = project.read("log.err")
    assert json.loads(mute.requests[0].body)["type"] == "hang" and log.count("is not taking alerts") == 1
    assert "1 failed, 2 passed" in project.read("log.out")
    (annotation,) = (properties for name, properties, _ in github_commands(log) if name == "error")
    assert (annotation["file"], annotation["line"]) == ("test_a.py", "9")
    assert f"HANG on gw0: {STUCK}" in log and "gputop-tests: 1 hang; exit code 1" in log
    assert STUCK in project.read("summary.md") and "HANG on" not in project.read("log.out")
    assert "s3cret" not in log + recorded_text(project)

    report = project.call([*MONITOR, "report", "out", "--html", "report.html"])
    assert report.returncode == 0 and report.stdout.startswith("test_stuck hung")
    assert "on this worker: test_a.py::test_before" in report.stdout
    assert "lock.acquire()" in project.read("report.html") and "the hook saw" in project.read("report.html")


def test_a_suspect_reaches_the_hook_just_before_it_is_ended(project):
    project.write("test_a.py", "import time\n\ndef test_stuck():\n    time.sleep(3600)")
    project.write("hook.py", HOOK)
    options = ["--on-suspect=kill", "--patience=4", "--hang-hook=python hook.py"]
    assert project.finish(project.watch(*PYTEST, "-n1", options=options)) == 1

    kill = project.first("kill")
    assert kill["reason"] == "suspect"
    assert f"the hook saw {STUCK} sleeping" in project.read(f"out/{kill['evidence']}")
    assert "the hook saw" not in project.read(f"out/{project.first('suspect')['evidence']}")


def test_a_dead_webhook_costs_a_healthy_run_one_warning(project):
    project.write("test_a.py", "def test_fine(): pass")
    with dead_url() as url:
        assert project.finish(project.watch(*PYTEST, hang_after=60, env={"GPUTOP_WEBHOOK": url})) == 0
    (warning,) = (line for line in project.read("log.err").splitlines() if "The webhook" in line)
    assert "connection refused" in warning
    assert "s3cret" not in project.read("log.err") + recorded_text(project)


def test_a_hang_that_is_left_running_shows_in_status_lines_and_metrics_until_the_job_is_cancelled(project):
    promtool = program("promtool")
    project.write("test_a.py", HANGS)
    run = project.watch(*PYTEST, "--junitxml=junit.xml", options=["--metrics-file=m.prom", "--status-every=1"])
    metrics = wait_for(lambda: "gputop_verdict{" in (text := project.read("m.prom")) and text, "a verdict metric")
    assert f'test="{STUCK}",verdict="hang"' in metrics
    assert subprocess.run([promtool, "check", "metrics"], input=metrics, text=True).returncode == 0
    wait_for(lambda: [x for x in project.read("log.err").splitlines() if "no output" in x and STUCK in x], "a status")

    run.send_signal(signal.SIGTERM)
    project.finish(run)
    assert f"was in {STUCK}" in project.read("log.err")
    assert project.junit() == [("test_before", "passed"), ("test_stuck", "error")]
    assert 'gputop_monitor_running{file="m.prom"} 0' in project.read("m.prom")
