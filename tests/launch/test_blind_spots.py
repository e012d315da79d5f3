"""What cannot be read is said once."""

import json
import shutil
import sys

import pytest
from harness import MONITOR, linux_only, wait_for, with_patch, with_py_spy

pytestmark = linux_only


def warnings(project):
    return [each["summary"] for each in project.events("warning") if each["kind"] != "no-gpu"]


def test_a_python_that_py_spy_cannot_read(project):
    """py-spy says the same of PyPy and of a process that has only just started, so only repeats tell them apart."""
    failure = "echo >>tries; echo 'Error: Failed to find python version from target process' >&2; exit 1"
    script = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.2)"
    monitor = with_py_spy(project, failure, "--hang-after=1", "--", sys.executable, "-c", script)
    wait_for(lambda: len(project.read("tries")) >= 5 and warnings(project))
    project.write("go", "")
    assert project.finish(monitor) == 0
    (warning,) = warnings(project)
    assert "Failed to find python version" in warning


def test_an_unknown_architecture(project):
    as_32_bit = [shutil.which("linux32") or pytest.skip("needs linux32"), *MONITOR]
    assert project.call([*as_32_bit, "run", "--out=out", "--sysfs=sysfs", "--", "true"]).returncode == 0
    (warning,) = warnings(project)
    assert "decoded only on x86_64 and aarch64" in warning
    checks = json.loads(project.call([*as_32_bit, "doctor", "--json", "--sysfs=sysfs"]).stdout)["checks"]
    assert {"name": "stacks", "status": "warn", "detail": warning} in checks


def test_yama_without_pystack(project):
    patch = "from gputop_tests.sources.stacks import ancestors as a\na.are_needed, a.can_read = lambda: True, bool"
    assert project.finish(with_patch(project, patch, "--preflight", "--", "true")) == 0
    (warning,) = warnings(project)
    assert "spawned ranks, servers, unittest and ctest have none" in warning
    assert "warn  stacks" in project.read("log.err")
