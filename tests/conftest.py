import contextlib
import gc
import signal

import pytest
from harness import Project
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from scripted_probe import ScriptedProbe

# With Textual and Hypothesis loaded, the usual rate of collection takes a good part of the time.
gc.set_threshold(50_000, 20, 50)

# A property's result must depend neither on chance nor on the machine's load.
settings.register_profile(
    "same", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("same")
# Hypothesis also draws on the constants of the modules that are loaded, which depend on a worker's earlier tests.
providers._get_local_constants = lambda: providers._local_constants

# A background job or nohup starts with these ignored, and every process that the tests start would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()
    # The monitor outlives its own bugs, so a test could pass in spite of one. A patched monitor has them on purpose.
    if not project.read("patched.py"):
        assert [line for line in project.read("out/events.jsonl").splitlines() if '"internal-error"' in line] == []


@pytest.fixture
def scripted_probe(project):
    with contextlib.closing(ScriptedProbe(project.start(["sleep", "600"]).pid)) as probe:
        yield probe
