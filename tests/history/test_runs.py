import _ctypes
import html
import json
import os
import shutil
import sys
import zipfile

import pytest
from harness import MONITOR, PYTEST, linux_only
from made_nights import counts
from made_recordings import ran, write

from gputop_tests.recording import home

pytestmark = linux_only


def install(project, version, code):
    """Build a wheel, and have a real installer put it in site/."""
    wheel = project.folder / f"toy_cuda_runtime-{version}-py3-none-any.whl"
    info = f"toy_cuda_runtime-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toy.py", code)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: toy-cuda-runtime\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", f"toy.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    done = project.call(["uv", "pip", "install", "--offline", "--no-cache", "-p", PYTEST[0], "--target=site", wheel])
    assert done.returncode == 0, done.stderr


def test_an_upgrade_between_two_runs_shows_in_the_hangs_report(project):
    pytest.importorskip("uv")
    project.env |= {"PYTHONPATH": "site", "PYTHONDONTWRITEBYTECODE": "1", "MY_TOKEN": "hunter2"}
    project.write("test_a.py", "import toy\ndef test_a(): toy.launch()")
    install(project, "3.1.0", "def launch(): pass")
    assert project.finish(project.watch(*PYTEST)) == 0
    assert (project.folder / ".gputop/.gitignore").read_text() == "*\n"
    (project.folder / "out").rename(project.folder / "good")

    install(project, "3.2.0", "import threading\ndef launch(): threading.Event().wait()")
    project.finish(project.watch(*PYTEST, "--junitxml=junit.xml", options=["--on-hang=kill"], hang_after=1))

    change = "toy-cuda-runtime 3.1.0 -> 3.2.0"
    assert f"Changed since this test last passed\n  {change}\n" in project.read(
        f"out/{project.first('hang')['evidence']}"
    )
    assert change in html.unescape(project.read("junit.xml"))
    assert "usually" in project.read("log.err")
    assert f"GPU-related changes\n  {change}\n" in project.call([*MONITOR, "diff", "good", "out"]).stdout
    assert "hunter2" not in project.read("out/events.jsonl")
    assert project.events()[-1]["type"] == "run_end"

    # From here on the history is all that is left of those runs, as in a CI job with a cache.
    shutil.rmtree(project.folder / "good")
    shutil.rmtree(project.folder / "out")
    project.finish(project.watch(*PYTEST, options=["--on-hang=kill"], hang_after=1))
    # Where stacks are slow to read, the verdict goes out first and a dump completes it.
    facts = [fact for event in project.events("hang", "dump") for fact in event["facts"]]
    assert f"This test hung here in 1 of the last 2 runs, first after {change}." in facts
    shutil.rmtree(project.folder / "out")
    found = json.loads(project.call([*MONITOR, "trends", "--json"]).stdout)
    assert (counts(found), found["damaged"]) == ({"test_a.py::test_a": (3, 2, 0, 0, 0)}, [])
    assert found["tests"][0]["lost_s"] >= 2 and found["places"][0]["changes"][0]["after"] == "3.2.0"


@pytest.mark.skipif(not hasattr(_ctypes, "__file__"), reason="needs a shared library to copy")
def test_a_library_that_a_test_loads_is_recorded_with_the_limits_and_variables(project):
    shutil.copy(_ctypes.__file__, project.folder / "libamdhip64.so.6.2.60204")
    project.write(
        "test_a.py",
        """
        import ctypes, time
        def test_a():
            ctypes.CDLL("./libamdhip64.so.6.2.60204")
            while "libamdhip64" not in open("out/events.jsonl").read():
                time.sleep(0.05)
        """,
    )
    project.finish(project.watch("sh", "-c", 'ulimit -n 500; HSA_XNACK=1 exec "$@"', "sh", *PYTEST, hang_after=60))
    facts = {}
    for event in project.events("environment"):
        for section, found in event["facts"].items():
            facts.setdefault(section, {}).update(found)
    assert facts["libraries"]["libamdhip64"] == f"6.2.60204 in {project.folder}"
    assert (facts["limits"]["open files"], facts["variables"]["HSA_XNACK"]) == ("500", "1")
    assert facts["system"]["kernel"].endswith(os.uname().release)
    assert facts["packages"]["pytest"] == pytest.__version__


def test_slow_factor_ends_a_spin_using_a_recording_that_was_copied_in(project):
    write(project.folder / ".gputop/from-the-cache", ran("test_a.py::test_a", 0.2))
    project.write("test_a.py", "def test_a():\n    while True: pass")
    assert project.finish(project.watch(*PYTEST, options=["--slow-factor=5"], hang_after=1)) == 1
    assert project.first("test_start")["usual_s"] == 0.2
    assert project.first("kill")["reason"] == "test-timeout"


def test_a_run_prunes_old_recordings_but_never_an_out_folder(project):
    folder = project.folder / ".gputop"
    named = ".gputop/20000101-000000-1"
    project.call([*MONITOR, "run", "--sysfs=sysfs", f"--out={named}", "--", "true"])
    for number in range(home.KEPT_RECORDINGS):
        os.close(home.hold(write(folder / f"20010101-0000{number:02}-1"), disposable=True))
    project.call([*MONITOR, "run", "--sysfs=sysfs", "--", "true"])
    assert project.events("run_end", out=named)
    assert not (folder / "20010101-000000-1").exists()
    assert len(list(folder.glob(f"*/{home.DISPOSABLE}"))) == home.KEPT_RECORDINGS


@pytest.mark.parametrize(
    "spoil", [lambda path: path.parent.touch(), lambda path: path.parent.mkdir() or os.mkfifo(path)]
)
def test_a_history_that_cannot_be_used_costs_nothing(project, spoil):
    spoil(project.folder / ".gputop" / home.HISTORY)
    project.write("test_a.py", "def test_a(): pass")
    assert project.finish(project.watch(*PYTEST, hang_after=60)) == 0
    assert {warning["kind"] for warning in project.events("warning")} <= {"no-gpu"}


def test_a_crash_shows_what_changed_too(project):
    write(project.folder / ".gputop/earlier", ran("test_a.py::test_a"), packages={"pytest": "1.0"})
    project.write("test_a.py", "import os\ndef test_a(): os.abort()")
    project.finish(project.watch(*PYTEST, hang_after=60))
    assert f"pytest 1.0 -> {pytest.__version__}" in project.read(f"out/{project.first('crash')['evidence']}")


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="needs a virtual environment")
def test_packages_are_found_without_the_probe(project):
    project.write("step.py", "import time\nwhile 'psutil' not in open('out/events.jsonl').read(): time.sleep(0.05)")
    process = project.watch(
        "sh", "-c", "until [ -e out/events.jsonl ]; do sleep 0.1; done; python step.py", hang_after=8
    )
    assert project.finish(process) == 0
    assert any(event["facts"].get("packages", {}).get("pytest") for event in project.events("environment"))
