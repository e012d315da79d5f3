"""``show`` on a real pseudo-terminal."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest
from harness import REPOSITORY, wait_for

VIEWER = """
    import pathlib, signal, time
    from gputop_tests import tui
    from gputop_tests.model import events as ev
    from tui_driving import ListFeed
    from tui_stories import T0, story

    class Feed(ListFeed):
        def poll(self):
            if pathlib.Path("crash").exists():
                raise RuntimeError("a bug")
            return [*super().poll(), ev.Sample(time=time.time(), gpus=self.gpus)]

    feed = Feed(story(hung=True))
    feed.gpus = feed.events[0].gpus
    signal.signal(signal.SIGTERM, lambda *_: tui.close())
    try:
        tui.show(lambda: [feed])
        outcome = "returned"
    except RuntimeError as error:
        outcome = f"raised {error}"
    assert signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
    pathlib.Path("outcome").write_text(outcome)
"""


class Terminal:
    def __init__(self, project, **streams):
        self.master, self.slave = pty.openpty()
        self.settings = termios.tcgetattr(self.slave)
        self.seen = b""
        env = {"PYTHONPATH": str(REPOSITORY / "tests"), "TERM": "xterm-256color", "TMUX": ""}
        command = [sys.executable, project.write("viewer.py", VIEWER)]
        self.process = project.start(command, env=env, **{"stdin": self.slave, "stdout": self.slave} | streams)
        self.expect(b"likely hang: futex")

    def expect(self, text):
        def arrived():
            while text not in self.seen and select.select([self.master], [], [], 0)[0]:
                self.seen += os.read(self.master, 1 << 16)
            return text in self.seen

        wait_for(arrived, repr(text))

    def close(self):
        for descriptor in (self.master, self.slave):
            with contextlib.suppress(OSError):
                os.close(descriptor)


@pytest.fixture
def terminal(project, request):
    """The viewer, with the streams that the test's parameter replaces."""
    with contextlib.closing(Terminal(project, **getattr(request, "param", {}))) as terminal:
        yield terminal


@pytest.mark.parametrize(
    ("ending", "terminal"),
    # Keys must work even when stdin is not the terminal.
    [("q", {"stdin": subprocess.DEVNULL}), ("SIGTERM", {}), ("crash", {})],
    indirect=["terminal"],
)
def test_the_terminal_is_restored(project, terminal, ending):
    terminal.expect(b"\x1b]9;gputop-tests: likely hang: tests/test_flux.py")
    assert termios.tcgetattr(terminal.slave) != terminal.settings
    if ending == "q":
        os.write(terminal.master, b"\xff\xfeq")
    elif ending == "SIGTERM":
        terminal.process.send_signal(signal.SIGTERM)
    else:
        project.write("crash", "")
    terminal.expect(b"\x1b[?1049l")
    assert project.finish(terminal.process) == 0
    assert project.read("outcome") == ("raised a bug" if ending == "crash" else "returned")
    assert termios.tcgetattr(terminal.slave) == terminal.settings
    assert terminal.seen.count(b"\x1b\\\a") == 1
    assert project.read("log.err") == ""


def test_it_returns_when_the_terminal_goes_away(project, terminal):
    terminal.master = os.close(terminal.master) or -1
    assert project.finish(terminal.process) == 0
    assert project.read("outcome") == "returned"


def test_it_closes_although_the_terminal_takes_no_output(project, terminal):
    termios.tcflow(terminal.slave, termios.TCOOFF)
    terminal.process.send_signal(signal.SIGTERM)
    assert project.finish(terminal.process) == 0
    assert project.read("outcome") == "returned"
