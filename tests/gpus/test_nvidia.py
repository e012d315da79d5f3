"""The real pynvml, against a stand-in library."""

import pytest
from gpu_support import HOST_PID
from nvml_stand_in import MIB, UNKNOWN_BYTES

from gputop_tests.diagnosis.gpu import GpuActivity, describe
from gputop_tests.model.gpus import Gpu


def test_readings_and_versions(bench):
    nvml = bench.nvidia(cards=2)
    nvml.set(1, busy=64, milliwatts=412_500, temperature="!4", memory=None)
    assert bench.watch() == (
        Gpu(0, "NVIDIA H100", 0, 500 * MIB, 81920 * MIB, 70, 700, 40, "NVIDIA", "0000:41:00.0", memory_busy_pct=0),
        Gpu(1, "NVIDIA H100", 64, None, None, 412.5, 700, None, "NVIDIA", "0000:42:00.0", memory_busy_pct=0),
    )
    assert bench.watcher.versions().items() >= {"NVIDIA driver": "590.48.01", "CUDA driver": "13.1"}.items()


def test_per_process_figures_tell_a_hung_worker_from_its_busy_neighbour(bench):
    nvml, worker, neighbour = bench.nvidia(), bench.process(), bench.process()
    nvml.set(busy=100, milliwatts=620_000, compute={worker: 2048 * MIB, neighbour: MIB}, samples={neighbour: 99})
    bench.watch()
    assert describe(bench.use(worker, state=GpuActivity.IDLE)).startswith(
        f"GPU 0 at 0% for this worker with 2.0 GiB held (100% from pid {neighbour} ("
    )
    assert bench.use(neighbour, state=GpuActivity.BUSY).neighbours == ()


@pytest.mark.parametrize(
    "answers",
    [{"samples": None}, {"samples": {}}, {"samples": {HOST_PID: 2}}, {"samples": {HOST_PID: 99}, "mps": {7: 1}}],
    ids=["unsupported", "no samples", "samples that miss most of the load", "MPS"],
)
def test_a_missing_sample_is_not_taken_for_idleness(bench, answers):
    nvml, worker = bench.nvidia(), bench.process()
    nvml.set(busy=100, milliwatts=620_000, compute={worker: MIB, HOST_PID: MIB}, **answers)
    bench.watch()
    assert bench.use(worker, state=GpuActivity.SHARED).own_busy_pct is None


def test_in_a_container_the_open_device_file_finds_the_client(bench):
    nvml, worker = bench.nvidia(cards=2), bench.process("nvidiactl", "nvidia-uvm", "nvidia1")
    nvml.set(1, busy=100, milliwatts=620_000, compute={HOST_PID: 300 * MIB}, samples={HOST_PID: 98})
    bench.watch()
    use = bench.use(worker, state=GpuActivity.SHARED)
    assert (use.gpu.index, use.held_bytes, use.own_busy_pct) == (1, 300 * MIB, 98)


def test_a_library_with_only_the_older_process_lists(bench):
    nvml, worker = bench.nvidia(lists="_v2"), bench.process()
    nvml.set(compute={worker: 300 * MIB})
    bench.watch()
    assert bench.use(worker, state=GpuActivity.IDLE).held_bytes == 300 * MIB


def test_the_load_of_an_mps_server_may_be_that_of_a_client_which_is_not_listed(bench):
    nvml, worker, server = bench.nvidia(), bench.process("nvidia0"), bench.process("nvidia0")
    nvml.set(busy=95, compute={server: MIB}, samples={server: 95})
    bench.watch()
    bench.use(worker, state=GpuActivity.SHARED)


def test_traffic_over_pcie_is_not_idleness(bench):
    nvml, worker = bench.nvidia(), bench.process()
    nvml.set(compute={worker: MIB}, pcie_bytes_per_s=12 * 10**9)
    bench.watch()
    assert "copying" in describe(bench.use(worker, state=GpuActivity.BUSY))
    nvml.set(pcie_bytes_per_s=16 * 10**6)
    bench.use(worker, state=GpuActivity.IDLE)


def test_memory_that_the_driver_does_not_count_is_unknown(bench):
    nvml, worker = bench.nvidia(), bench.process()
    nvml.set(graphics={worker: UNKNOWN_BYTES})
    bench.watch()
    assert bench.use(worker, state=GpuActivity.IDLE).held_bytes is None


def test_mig_has_no_load_and_a_container_sees_only_its_slice(bench):
    nvml, worker = bench.nvidia(), bench.process()
    nvml.set(memory="!4", compute="!4")
    nvml.add_slice(2, instance=9, memory=(9900 * MIB, 9984 * MIB), compute={worker: 9000 * MIB})
    (gpu,) = bench.watch()
    assert (gpu.busy_pct, gpu.vram_used, gpu.vram_total, gpu.power_w) == (None, 9900 * MIB, 9984 * MIB, 70)
    assert bench.use(worker, state=GpuActivity.UNKNOWN).held_bytes == 9000 * MIB
    assert any("MIG instance 9 of GPU 0" in warning for warning in bench.warnings("vram-full"))


@pytest.mark.parametrize(
    ("answer", "fault"), [("!15", "lost"), ("!16", "in need of a reset"), ("!999", "not responding")]
)
def test_a_failed_card_is_a_fault_for_its_users(bench, answer, fault):
    nvml, worker = bench.nvidia(cards=2), bench.process()
    nvml.set(0, compute={worker: MIB})
    bench.watch()
    nvml.set(0, all=answer)
    assert describe(bench.use(worker, state=GpuActivity.FAULTY)) == f"GPU 0 {fault}"
    assert bench.watcher.gpus[1].fault is None


def test_a_card_that_is_lost_from_the_start_keeps_its_number(bench):
    nvml = bench.nvidia(cards=2)
    nvml.set(0, all="!15")
    assert [(gpu.index, gpu.fault) for gpu in bench.watch()] == [(0, "lost"), (1, None)]
    nvml.set(0, all=None)
    bench.until(lambda: (bench.watcher.gpus[0].name, bench.watcher.gpus[0].fault) == ("NVIDIA H100", None))


@pytest.mark.parametrize("moment", ["from the start", "later"])
def test_a_call_that_blocks_hides_no_other_card(bench, moment):
    nvml = bench.nvidia(cards=2)
    if moment == "later":
        bench.watch(patience_s=1)
    nvml.set(0, all="!block")
    if moment != "later":
        bench.watch(patience_s=1)
    nvml.set(1, busy=12)
    expected = [("not responding", None), (None, 12)]
    bench.until(lambda: [(gpu.fault, gpu.busy_pct) for gpu in bench.watcher.gpus] == expected)


def test_a_call_that_crashes_shows_as_not_responding_until_it_stops(bench):
    nvml = bench.nvidia()
    bench.watch(patience_s=0.5)
    nvml.set(busy="!crash")
    bench.until(lambda: bench.watcher.gpus[0].fault == "not responding")
    nvml.set(busy=5)
    bench.until(lambda: bench.watcher.gpus[0].busy_pct == 5)


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        ("!18", "gpu-driver-mismatch", "Reboot"),
        ("!crash", "gpu-driver-failed", "crashes"),
        ("!9", "no-gpu", "No GPU found"),
    ],
)
def test_a_driver_that_cannot_start_is_explained(bench, answer, kind, words):
    bench.nvidia(init=answer)
    assert bench.watch() == ()
    bench.tick()
    assert [notice.kind for notice in bench.notices] == [kind]
    assert words in bench.notices[0].summary
