"""A test's phases reach the monitor through memory, beside the channel's lines. No race may tell the two apart."""

import os
import sys

import pytest
from harness import linux_only, needs_namespaces

from gputop_tests.probe import protocol
from gputop_tests.sources.runners.pytest_channel import Channels

pytestmark = linux_only


@pytest.fixture
def probe(scripted_probe):
    """It is in the call of its first test."""
    probe = scripted_probe
    probe.say("hello", {"name": "main", "session": probe.pid, "resumable": True, "has_slot": True})
    probe.say("start", "test_a")
    probe.mark(4 + protocol.CALL)
    probe.info = probe.poll()[0]
    return probe


def test_only_a_new_mark_is_a_boundary_even_in_the_same_phase(probe):
    steps = probe.info.steps
    probe.poll()
    assert (probe.info.phase, probe.info.steps) == ("call", steps)
    probe.mark(16 + protocol.CALL)
    probe.poll()
    assert (probe.info.phase, probe.info.steps) == ("call", steps + 1)


def test_a_kill_is_withdrawn_if_the_test_has_reached_another_phase(probe):
    probe.mark(8 + protocol.TEARDOWN)
    assert not probe.runner.claim(probe.info, "", "")
    probe.poll()
    assert probe.info.phase == "teardown" and probe.runner.claim(probe.info, "", "")


def test_a_mark_does_not_overtake_a_line(probe, monkeypatch):
    def nothing_yet(_channels):
        yield from ()
        probe.say("interrupted")
        probe.mark(8 + protocol.TEARDOWN)

    with monkeypatch.context() as racing:
        racing.setattr(Channels, "lines", nothing_yet)
        probe.poll()
    assert (probe.info.phase, probe.info.is_interrupted) == ("call", False)
    probe.poll()
    assert (probe.info.phase, probe.info.is_interrupted) == ("teardown", True)


def test_the_slots_cannot_be_taken_from_under_a_test(probe):
    with pytest.raises(PermissionError):
        os.truncate(probe.slots, 0)


@pytest.mark.parametrize(
    "wrapper",
    [
        pytest.param([], id="in-memory"),
        pytest.param(["unshare", "-rpf", "--mount-proc"], id="as-lines", marks=needs_namespaces),
    ],
)
def test_each_hang_is_named_in_its_phase(project, wrapper):
    project.write(
        "test_it.py",
        """
        import pytest, threading

        @pytest.fixture
        def stuck(request):
            if request.param == "setup": threading.Event().wait()
            yield request.param
            if request.param == "teardown": threading.Event().wait()

        @pytest.mark.parametrize("stuck", ["teardown", "setup", "call"], indirect=True)
        def test_it(stuck):
            if stuck == "call": threading.Event().wait()
        """,
    )
    assert project.finish(project.watch(*wrapper, sys.executable, "-m", "pytest", options=["--on-hang=kill"])) == 1
    assert [(each["test"], each["phase"]) for each in project.events("hang")] == [
        (f"test_it.py::test_it[{phase}]", phase) for phase in ("teardown", "setup", "call")
    ]
