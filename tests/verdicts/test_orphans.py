"""Whose an orphan is, when it carries no trace of its worker."""

import signal
import time

from harness import PYTEST, linux_only, wait_for


@linux_only
def test_an_orphan_is_its_tests_although_the_monitor_hears_of_that_test_late(project):
    project.write(
        "test_it.py",
        """
        import os, subprocess, time
        def test_first():
            while not os.path.exists("gate"):
                time.sleep(0.05)
        def test_reads_from_a_daemon():
            subprocess.check_output(["sh", "-c", "sleep 6000 & touch started"], env={"PATH": os.environ["PATH"]})
        """,
    )
    monitor = project.watch(*PYTEST, "-n1", hang_after=3)
    project.first("test_start")
    monitor.send_signal(signal.SIGSTOP)
    project.write("gate", "")
    started = project.folder / "started"
    wait_for(lambda: started.exists() and time.time() - started.stat().st_mtime > 1.5, "an orphan older than a poll")
    monitor.send_signal(signal.SIGCONT)
    assert "orphan" in project.first("hang", "suspect")["summary"]
