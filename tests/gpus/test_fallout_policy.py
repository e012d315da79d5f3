"""What follows from the state in which a test leaves its GPU, as pure decisions and in the simulated world."""

import pytest
import simulation
from gpu_trees import GIB
from simulation import blocks, computes, simulate

from gputop_tests.diagnosis.policy import gpu_fallout as policy
from gputop_tests.diagnosis.words import gpu_fallout as words
from gputop_tests.model.gpus import NOT_RESPONDING, Gpu, GpuUse, Holder
from gputop_tests.model.stacks import Frame

STUCK, WORKS = [blocks().beside_a_gpu(0)], [computes(100).beside_a_gpu(90)]


def gpu(index=0, fault=None, used_gib=2):
    return Gpu(index, "simulated", None if fault else 0, used_gib * GIB, 80 * GIB, fault=fault)


@pytest.fixture
def card(monkeypatch):
    """Give the simulated world one GPU, whose fault and unclaimed GiB are functions of the run."""

    def install(fault=lambda run: None, unclaimed_gib=lambda run: 1):
        class Gpus(simulation.Quiet):
            fresh_after_s = 2.0

            def __init__(self, sources):
                self._run, self._uses = sources.world, sources.gpus.uses

            @property
            def gpus(self):
                return (gpu(fault=fault(self._run)),)

            def uses(self, pids):
                return tuple(GpuUse(self.gpus[0]) if fault(self._run) else use for use in self._uses(pids))

            def silent_s(self, index):
                return 0.0

            def unclaimed_bytes(self, index, dead=(), alive=()):
                return unclaimed_gib(self._run) * GIB

        class Sources(simulation.Sources):
            def __init__(self, world):
                super().__init__(world)
                self.gpus = Gpus(self)

        monkeypatch.setattr(simulation, "Sources", Sources)

    return install


def warned(run):
    return [each.kind for each in run.events("warning")]


@pytest.mark.parametrize(("release_s", "kinds"), [(20, []), (1000, ["vram-not-returned"])])
def test_memory_that_does_not_come_back_in_time_is_reported_once(card, release_s, kinds):
    card(unclaimed_gib=lambda run: 40 if run.events("kill") and run.elapsed_s < run.time_of("kill") + release_s else 1)
    run = simulate(STUCK, WORKS, on_hang="kill")
    assert (warned(run), run.outcomes) == (kinds, ["failed", "passed"])


@pytest.mark.parametrize("option", ["on_hang", "on_suspect"])
def test_a_dead_gpu_stops_the_run_after_one_test_and_then_the_hook_runs(card, option):
    card(fault=lambda run: NOT_RESPONDING if run.elapsed_s > 10 else None)
    run = simulate(STUCK, STUCK, STUCK, **{option: "kill"})
    assert (run.story, warned(run)[0]) == (["suspect", "kill"], "gpu-dead")
    assert 600 <= run.time_of("kill") < 620
    assert run.hooks[-1].kind == "gpu-dead"


def test_a_dead_gpu_ends_nothing_without_a_kill_option(card):
    card(fault=lambda run: NOT_RESPONDING)
    assert simulate(STUCK, until=1500).story == ["suspect"]


def test_silent_sensors_do_not_stop_a_run_that_works(card):
    card(fault=lambda run: NOT_RESPONDING)
    run = simulate(WORKS, WORKS, on_hang="kill", on_suspect="kill")
    assert (warned(run), run.outcomes) == ([], ["passed", "passed"])


@pytest.mark.parametrize(("later", "kills"), [([WORKS, WORKS], 1), ([STUCK, WORKS], 2)], ids=["works", "hangs again"])
def test_a_silent_gpu_on_which_a_test_has_passed_gets_another_try(card, later, kills):
    card(fault=lambda run: NOT_RESPONDING)
    run = simulate(WORKS, WORKS, STUCK, *later, on_suspect="kill")
    assert (len(run.events("kill")), "gpu-dead" in warned(run)) == (kills, kills == 2)


def test_a_reset_after_a_kill_does_not_stop_the_run(card):
    card(fault=lambda run: NOT_RESPONDING if run.events("kill") and run.elapsed_s < run.time_of("kill") + 40 else None)
    run = simulate(STUCK, WORKS, on_hang="kill")
    assert (warned(run), run.outcomes) == ([], ["failed", "passed"])


@pytest.mark.parametrize(
    ("tests", "count"),
    [([STUCK] * 4, 1), ([STUCK, STUCK, WORKS, STUCK], 0), ([[blocks()]] * 3, 0)],
    ids=["in a row", "with a pass between", "off the GPU"],
)
def test_hangs_in_the_same_device_call_are_pointed_out(tests, count):
    assert warned(simulate(*tests, on_hang="kill")) == ["gpu-repeated-hang"] * count


def test_a_device_call_is_known_by_its_name_or_else_its_line():
    line = Frame("test_it", "test_it.py", 7, own=True, source="fence.wait()")
    inner, outer = (Frame(name, native=True) for name in ("cuStreamSynchronize", "cudaStreamSynchronize"))
    assert policy.device_call([Frame("sched_yield", native=True), inner, outer, line]) == "cudaStreamSynchronize"
    assert policy.device_call([Frame("syscall", native=True), line]) == '"fence.wait()"'


def test_only_a_worker_whose_gpus_all_respond_can_take_over():
    workers = {"same": [0], "other": [1], "both": [0, 1], "not seen yet": []}
    assert policy.can_take_over(workers, [gpu(0, "lost"), gpu(1)]) == ["other", "not seen yet"]
    assert policy.can_take_over(workers, [gpu(0, "lost"), gpu(1, "lost")]) == []


def test_a_dead_card_that_a_worker_can_merely_reach_is_not_its_own():
    dead = gpu(0, NOT_RESPONDING)
    uses = [GpuUse(dead, confirmed=False)]
    assert policy.own_uses(uses, (), [dead, gpu(1)]) == []
    assert policy.own_uses(uses, {0}, [dead, gpu(1)]) == policy.own_uses(uses, (), [dead]) == uses


def test_a_lost_gpu_is_dead_at_once_and_a_silent_one_after_a_while():
    assert policy.is_dead(gpu(fault="lost"), 0, 60)
    assert [policy.is_dead(gpu(fault=NOT_RESPONDING), silent_s, 600) for silent_s in (59, 60)] == [False, True]


@pytest.mark.parametrize(("before", "now", "owed"), [(1, 41, 40), (1, 3, 0), (None, 41, 0), (1, None, 0)])
def test_only_memory_that_matters_and_is_known_is_waited_for(before, now, owed):
    assert policy.owed_bytes(policy.Share(before and before * GIB), gpu(), now and now * GIB) == owed * GIB


def test_memory_that_the_driver_gives_to_nobody_is_called_that():
    text = words.holders(gpu(used_gib=70), [Holder(7, "pid 7 (python)", 10 * GIB)], {}, ["pid 9 (vllm), started by t"])
    assert "names no process for 60.0 GiB" in text
    assert "have it open: pid 9 (vllm), started by t." in text
