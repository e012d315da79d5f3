import socket
import subprocess
import sys

import pytest
from harness import linux_only, wait_for
from outside_runs import MODES, watch

pytestmark = linux_only


@pytest.mark.parametrize("mode", MODES)
def test_the_verdict_on_a_script_names_its_stuck_step(project, mode):
    project.write("job.sh", "mkfifo results\ntouch ready\nsort results\necho done\n")
    _, finish = watch(project, mode, ["sh", "job.sh"], "ready")
    assert finish() != 0
    assert "done" not in project.read("log.out")
    assert "sort results" in project.first("hang")["summary"]
    wait_for(lambda: not project.survivors(), project.survivors)


def test_pip_retrying_for_ever_is_a_suspect_that_quotes_the_line(project):
    pip = [sys.executable, "-m", "pip"]
    if subprocess.run([*pip, "--version"], capture_output=True).returncode:
        pytest.skip("needs pip")
    # Bound and not listening, so that it refuses connections and nobody else can take it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}/simple"
        options = ["--isolated", "--disable-pip-version-check", "--no-cache-dir", "--retries=50", "-i", index]
        env = {"PIP_CONFIG_FILE": "/dev/null", "no_proxy": "*", "NO_PROXY": "*"}
        project.watch(*pip, "download", *options, "ring", options=["--on-hang=kill"], hang_after=3, env=env)
        verdict = project.first("hang", "suspect")
    assert (verdict["type"], verdict["kind"]) == ("suspect", "retry-loop")
    assert "Retrying (Retry(total=" in verdict["summary"]
    assert project.events("kill") == []


def test_a_shell_loop_that_only_repeats_itself_is_a_suspect(project):
    project.write("job.sh", 'until test -e lease; do echo "$(date) waiting for a lease"; sleep 1; done\n')
    monitor = project.watch("sh", "job.sh", options=["--on-hang=kill"], hang_after=4)
    verdict = project.first("hang", "suspect")
    assert (verdict["type"], verdict["kind"]) == ("suspect", "retry-loop")
    assert "waiting for a lease" in verdict["summary"]
    project.write("lease", "")
    assert project.finish(monitor) == 0
