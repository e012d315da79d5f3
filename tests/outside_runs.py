"""Watch a run that has no probe, by starting it or by attaching to it."""

import subprocess

from harness import MONITOR, wait_for

MODES = ("run", "attach")
# The project's PATH starts with this Python's own folder.
LIT = ["lit"]


def watch(project, mode, command, ready, options=("--on-hang=kill",), hang_after=3):
    """Returns the monitor, and a function that waits for the end and gives the command's exit code.

    An attach comes once the file ``ready`` exists. The run then writes to a pipe, which the monitor cannot read.
    """
    if mode == "run":
        monitor = project.watch(*command, options=options, hang_after=hang_after)
        return monitor, lambda: project.finish(monitor)
    run = project.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    copier = project.start(["cat"], stdin=run.stdout)
    run.stdout.close()
    wait_for((project.folder / ready).exists, f"the file {ready}")
    fixed = ["--headless", f"--hang-after={hang_after}", "--sysfs=sysfs", "--out=out"]
    monitor = project.start([*MONITOR, "attach", *fixed, *options, run.pid])

    def finish():
        for process in (run, copier, monitor):
            project.finish(process)
        return run.returncode

    return monitor, finish


def results(project):
    return sorted((event["test"], event["outcome"]) for event in project.events("test_end"))


def lit_suite(project, name, test_format):
    config = f"""
        import os, lit.formats
        config.name, config.suffixes, config.test_format = {name!r}, [".test"], lit.formats.{test_format}
        config.environment["HARNESS_TOKEN"] = os.environ["HARNESS_TOKEN"]
    """
    project.write(f"{name}/lit.cfg.py", config)
