"""GPU readings decide verdicts: real pytest runs under the monitor, beside stand-in drivers."""

import pytest
from gpu_trees import AmdTree
from harness import PYTEST, linux_only, wait_for
from nvml_stand_in import MIB

from gputop_tests.sources.proc.live_environment import LiveEnvironment

pytestmark = linux_only

WAITS_ON_GPU = """
    import os, threading
    from gpu_trees import AmdTree

    def test_stuck():
        tree = AmdTree("sysfs")
        tree.use(gpu={gpu})
        {more}
        threading.Event().wait()
"""


def amd_run(bench, gpu=0, more="pass", **options):
    AmdTree.install(bench.project.folder)
    bench.project.write("test_it.py", WAITS_ON_GPU.format(gpu=gpu, more=more))
    return bench.project.watch(*PYTEST, **options)


def gpu_loads(event):
    return [(gpu["index"], gpu["busy_pct"]) for gpu in event["gpus"]]


def test_verdicts_arrive_while_another_cards_sensor_blocks(bench):
    AmdTree.build(bench.sysfs, cards=2)
    run = amd_run(bench, gpu=1, more="tree.block(gpu=0)", options=["--on-hang=kill"], hang_after=4)
    hang = bench.project.first("hang")
    assert (hang["kind"], gpu_loads(hang)) == ("futex-gpu-idle", [(1, 0)])
    assert bench.project.finish(run) == 1
    wait_for(lambda: not bench.project.survivors(), "the blocked helper to go")


def test_a_wedged_gpu_is_evidence_and_no_reason_to_kill(bench):
    AmdTree.build(bench.sysfs).block()
    amd_run(bench, options=["--on-hang=kill"], hang_after=4)
    verdict = bench.project.first("hang", "suspect")
    assert (verdict["type"], gpu_loads(verdict)) == ("suspect", [(0, None)])
    assert "not responding" in verdict["summary"]
    assert "gpu-fault" in [warning["kind"] for warning in bench.project.events("warning")]


def test_a_neighbours_load_gives_a_suspect_that_names_it(bench):
    tree, neighbour = AmdTree.build(bench.sysfs), bench.process()
    tree.use(neighbour)
    tree.set_load(92)
    amd_run(bench)
    verdict = bench.project.first("hang", "suspect")
    assert verdict["type"] == "suspect"
    assert f"pid {neighbour} " in verdict["summary"]
    tree.set_load(0)
    assert bench.project.first("hang")["kind"] == "futex-gpu-idle"


def test_on_a_shared_nvidia_gpu_only_the_idle_worker_is_hung(bench):
    nvml, project = bench.nvidia(), bench.project
    project.write(
        "test_it.py",
        """
        import os, pathlib, threading, pytest

        @pytest.mark.parametrize("name", ["computing", "stuck"])
        def test_waits(name):
            pathlib.Path(name).write_text(str(os.getpid()))
            while not os.path.exists("go"):
                sum(range(100_000))
            threading.Event().wait()
        """,
    )
    project.watch(*PYTEST, "-n2")
    computing, stuck = (int(wait_for(lambda name=name: project.read(name))) for name in ("computing", "stuck"))
    nvml.set(busy=100, milliwatts=600_000, compute={computing: MIB, stuck: MIB}, samples={computing: 99})
    project.write("go", "")
    hang = project.first("hang")
    assert (hang["pid"], hang["kind"], gpu_loads(hang)) == (stuck, "futex-gpu-idle", [(0, 100)])
    assert (project.first("suspect")["pid"], len(project.events("hang"))) == (computing, 1)
    nvml.set(busy=0, milliwatts=70_000, samples={})
    wait_for(lambda: computing in [event["pid"] for event in project.events("hang")], "the second hang")


def test_a_worker_outside_the_visible_set_that_its_conftest_gave_it_is_warned_of(bench):
    if LiveEnvironment(bench.process()).read() is None:
        pytest.skip("needs ptrace")
    AmdTree.build(bench.sysfs, cards=2)
    bench.project.write("conftest.py", "import os; os.environ['ROCR_VISIBLE_DEVICES'] = '1'")
    amd_run(bench, gpu=0, env={"ROCR_VISIBLE_DEVICES": "0,1"})
    wait_for(lambda: any(each["kind"] == "gpu-outside-visible-set" for each in bench.project.events("warning")))


@pytest.mark.parametrize(("required", "starts"), [(1, True), (2, False)])
def test_preflight_starts_the_command_only_on_a_sound_machine(bench, required, starts):
    AmdTree.build(bench.sysfs)
    project = bench.project
    code = project.finish(project.watch("echo", "started", options=["--preflight", f"--require-gpus={required}"]))
    assert (code == 0, project.read("log.out")) == (starts, "started\n" if starts else "")
    assert f"1 GPU responding, {required} required" in project.read("log.err")
