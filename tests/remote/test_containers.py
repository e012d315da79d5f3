"""A command prefix into other PID and mount namespaces, where discovery sees only this test's run."""

import shlex
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
from harness import PYTEST, linux_only, wait_for
from ssh_runner import SshRunner

pytestmark = linux_only

UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]


class Container:
    def __init__(self, project):
        if not shutil.which("nsenter") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("needs unshare, nsenter and permission to make namespaces")
        holder = psutil.Process(project.start([*UNSHARE, "sleep", "1000"], log="container").pid)
        (init,) = wait_for(lambda: [each for each in holder.children() if each.name() == "sleep"], "the namespaces")
        self.enter = [shutil.which("nsenter"), f"--target={init.pid}", "-U", "--preserve-credentials", "-p", "-m", "-w"]
        self.option = f"--exec={shlex.join(self.enter)}"


@pytest.fixture
def container(project):
    project.env["XDG_CACHE_HOME"] = str(project.folder / "cache")
    return Container(project)


def test_a_run_in_a_container_is_found_and_its_hang_is_killed(project, suite, container):
    run = suite.start("-n1", "--junitxml=junit.xml", prefix=container.enter)
    monitor = project.start(suite.attach(container.option, "--on-hang=kill"))
    assert project.finish(monitor) == 1, project.read("log.err")
    (hang,) = project.events("hang")
    assert hang["test"] == "test_suite.py::test_stuck"
    assert project.events("run_start")[0]["pid"] < 10
    assert project.finish(run) == 1
    assert ("test_after", "passed") in project.junit()


def test_a_fleet_stays_up_for_each_run_while_a_host_is_dead_and_another_is_mute(project, suite, container):
    runner = SshRunner(project, login_prefix=container.enter)
    project.write("test_brief.py", "def test_brief():\n    open('gate').read()\n")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts = runner.options(f"ssh://runner:{mute.getsockname()[1]}", "closed", "runner")
        monitor = project.start(suite.attach(*hosts, "--all"))
        wait_for(lambda: "waiting for a test run" in project.read("log.err"), lambda: project.read("log.err"))
        for count in (1, 2):
            run = project.start([*container.enter, *PYTEST, "test_brief.py"], log="suite")
            seen = wait_for(lambda n=count: len(found := list(project.folder.glob("out/runner-*"))) == n and found)
            suite.release()
            assert project.finish(run) == 0
            for folder in seen:
                project.first("run_end", out=f"out/{folder.name}")
        assert "[closed]: not connected" in project.read("log.err")
        monitor.send_signal(signal.SIGTERM)
        assert project.finish(monitor) == 0
