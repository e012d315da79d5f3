"""The TUI in tmux, against a real sshd."""

import contextlib
import shutil

import pytest
from harness import linux_only, wait_for
from tmux_window import TmuxWindow

pytestmark = [linux_only, pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")]


@pytest.fixture
def window(project):
    with contextlib.closing(TmuxWindow(project.folder, project.env)) as window:
        yield window


def test_a_host_key_is_asked_for_first_then_the_link_goes_stale_and_d_and_k_work(project, suite, runner, window):
    run = suite.start("-n1", "--junitxml=junit.xml")
    window.run(*suite.attach(*runner.options("stranger"), run.pid, headless=False))
    window.shows("continue connecting")
    window.keys("yes", "Enter")
    window.shows("test_stuck", "likely hang")

    runner.cut()
    window.shows("STALE")
    runner.mend()
    wait_for(lambda: len(list(project.folder.glob("out/evidence/*-hang.txt"))) == 2, "the same verdict again")
    window.keys("d")
    dump = project.first("dump")
    window.shows("dumped")
    assert "test_stuck" in project.read(f"out/{dump['evidence']}")

    window.keys("k")
    window.shows("xdist starts another")
    window.keys("y")
    assert project.first("kill")["reason"] == "user"
    assert project.finish(run) == 1
    assert ("test_after", "passed") in project.junit()
    window.keys("q")
    window.shows("exit=0")


def test_an_installed_copy_works_through_ssh_t(project, suite, runner, window):
    run = suite.start()
    command = suite.attach(f"--out={project.folder}/out", run.pid, headless=False)
    window.run("ssh", "-F", runner.config, "-t", "runner", *command)
    window.shows("test_stuck", "likely hang")
    window.keys("q")
    window.shows("exit=0")
    assert run.poll() is None
