import json
import sys

from attaching import needs_ptrace, start_pytest
from harness import MONITOR, wait_for

pytestmark = needs_ptrace

DUMP = [*MONITOR, "dump", "--sysfs=sysfs"]


def test_only_a_proof_is_called_a_hang(project):
    suite = """
        import ctypes, os, pathlib, threading

        def ready(name):
            os.mkdir(f"up-{name}")
            if len(list(pathlib.Path().glob("up-*"))) == 2:
                pathlib.Path("stuck").touch()

        def test_wait():
            ready("wait")
            threading.Event().wait()

        def test_mutex():
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            ready("mutex")
            libc.pthread_mutex_lock(mutex)
    """
    run = start_pytest(project, suite, "-n2")

    def dump_with_a_hang():
        """On a crowded machine, one dump's few seconds may be too few for a verdict."""
        found = json.loads(project.call([*DUMP, "--json", run.pid]).stdout)
        return found["workers"][0]["status"] == "hang" and found

    found = wait_for(dump_with_a_hang)
    rows = [(each["test"], each["status"], each["confidence"]) for each in found["workers"]]
    assert rows == [
        ("test_it.py::test_mutex", "hang", "certain"),
        ("test_it.py::test_wait", "waiting", None),
        (None, "idle", None),
    ]
    assert "mutex that it holds itself" in found["summary"]
    assert any(frame["native"] for frame in found["workers"][0]["stacks"][0]["frames"])
    assert run.poll() is None
    assert not (project.folder / ".gputop").exists()


def test_any_tree_will_do(project):
    result = project.call([*DUMP, project.start(["sh", "-c", "sleep 300; true \x1b]52;c;AAAA\x07"]).pid])
    assert result.returncode == 0
    assert all(words in result.stdout for words in ("Watched for", "too short", "(sleep", "asleep"))
    assert "\x1b" not in result.stdout


def test_a_healthy_wait_is_not_interrupted(project):
    script = """if True:
        import ctypes, pathlib
        libc = ctypes.CDLL(None)
        pathlib.Path("up").touch()
        libc.epoll_wait(libc.epoll_create1(0), ctypes.create_string_buffer(64), 1, -1)
    """
    server = project.start([sys.executable, "-c", script])
    wait_for((project.folder / "up").exists)
    assert "waiting" in project.call([*DUMP, server.pid]).stdout
    assert server.poll() is None
