import pytest
from harness import MONITOR, PYTEST, wait_for
from ssh_runner import SshRunner

SUITE = """
    import ctypes, os, threading, time

    def test_stuck():
        # Lets a monitor that is not an ancestor read this process, where Yama would forbid it.
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
        open(f"started-{os.getpid()}", "w").close()
        with open("gate") as gate:
            gate.read()

    def test_after():
        pass
    """


class Suite:
    """A pytest run, started with no monitor, that is stuck on a named pipe until it is released."""

    def __init__(self, project):
        self._project = project
        project.write("test_suite.py", SUITE)
        project.call(["mkfifo", "gate"])

    def start(self, *options, prefix=()):
        count = len(self._started())
        process = self._project.start([*prefix, *PYTEST, "-p", "no:gputop_probe", *options], log="suite")
        wait_for(lambda: len(self._started()) > count, lambda: self._project.read("suite.out"))
        return process

    def release(self):
        (self._project.folder / "gate").write_text("")

    def attach(self, *options, headless=True):
        """The command that watches it. Anybody may open the gate, so it is a hang only after the patience."""
        fixed = ["--hang-after=2", "--patience=2", f"--sysfs={self._project.folder}/sysfs", "--out=out"]
        return [*MONITOR, "attach", *["--headless"] * headless, *fixed, *options]

    def _started(self):
        return list(self._project.folder.glob("started-*"))


@pytest.fixture
def suite(project):
    return Suite(project)


@pytest.fixture
def runner(project):
    return SshRunner(project)
