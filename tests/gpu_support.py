"""Fixtures for the tests of GPU readings: a watcher that is driven as the engine drives it, and real processes."""

import json
import subprocess
import sys

import pytest
from harness import MONITOR, wait_for
from nvml_stand_in import DRIVER, Nvml

from gputop_tests.diagnosis.gpu import activity
from gputop_tests.sources.gpus.watcher import GpuWatcher

# No process has these, as with a host's pids seen from a container.
HOST_PID, OTHER_HOST_PID = 4_999_001, 4_999_002
_HOLDER = """
import os, sys
files = [open(path, "a") for path in sys.argv[2:]]
child = os.fork() if sys.argv[1] == "fork" else 1
if child:
    print(child, *(file.fileno() for file in files), flush=True)
sys.stdin.read()
"""


class Bench:
    def __init__(self, project, monkeypatch):
        self.project, self.sysfs = project, project.folder / "sysfs"
        self.watcher, self.notices = None, []
        self._monkeypatch, self._families = monkeypatch, []
        for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            project.env.pop(name, None)
        # Hides the machine's own NVIDIA cards: the loader stops at a file that is not a library.
        project.write("no-nvml/libnvidia-ml.so.1", "")
        self.set_env(LD_LIBRARY_PATH=str(project.folder / "no-nvml"))

    def set_env(self, **variables):
        self.project.env.update(variables)
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)

    def nvidia(self, cards=1, lists="_v3", **driver):
        nvml = Nvml(self.project.folder / "nvml", cards, lists)
        nvml.set(DRIVER, **driver)
        self.set_env(**nvml.env)
        return nvml

    def watch(self, patience_s=60):
        self.watcher = GpuWatcher(self.sysfs, 0.05, patience_s)
        return self.watcher.first(60)

    def process(self, *nodes, env=None, fork=False):
        """A process that holds plain files named like these devices. With ``fork``, it and its child."""
        paths = [self.project.write(f"dev/{node}", "") for node in nodes]
        command = [sys.executable, "-S", "-c", _HOLDER, "fork" if fork else "", *paths]
        process = self.project.start(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child = int(process.stdout.readline().split()[0])
        return (process.pid, child) if fork else process.pid

    def tick(self):
        self.notices += self.watcher.poll()
        for family in self._families:
            self.watcher.uses(family)

    def until(self, condition):
        return wait_for(lambda: self.tick() or condition(), lambda: f"a condition, with {self.watcher.gpus}")

    def uses(self, *pids, until=lambda uses: uses):
        """Watch this family from now on, and wait for its uses to meet the condition."""
        if set(pids) not in self._families:
            self._families.append(set(pids))
        seen = []

        def met():
            seen[:] = self.watcher.uses(set(pids))
            return until(seen)

        wait_for(lambda: self.tick() or met(), lambda: f"other uses than {seen}")
        return seen

    def use(self, *pids, state):
        """Wait for the family to have one GPU, in this state."""
        return self.uses(*pids, until=lambda uses: [activity(use) for use in uses] == [state])[0]

    def warnings(self, kind):
        return [notice.summary for notice in self.notices if notice.kind == kind]

    def doctor(self, *options, **more):
        """The exit code, the GPUs, and the checks by name."""
        done = self.project.call([*MONITOR, "doctor", "--json", "--sysfs=sysfs", *options], **more)
        assert not done.stderr
        report = json.loads(done.stdout)
        return done.returncode, report["gpus"], {check["name"]: check for check in report["checks"]}


@pytest.fixture
def bench(project, monkeypatch):
    bench = Bench(project, monkeypatch)
    yield bench
    if bench.watcher:
        bench.watcher.close()
