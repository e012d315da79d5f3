"""AMD readings from made-up sysfs trees."""

import errno
import os
import shutil
import struct

import pytest
from gpu_trees import GIB, AmdTree

from gputop_tests.sources.gpus.drivers import amd_sensors, amd_topology
from gputop_tests.sources.gpus.drivers.amd_sensors import CardSensors
from gputop_tests.sources.gpus.drivers.amd_topology import read_topology
from gputop_tests.sources.gpus.readings import Sensors


@pytest.fixture
def tree(tmp_path):
    return AmdTree.build(tmp_path / "tree", cards=2)


def devices(tree):
    return [unit.device for card in read_topology(str(tree.root)).cards for unit in card.units]


def reader(tree):
    card = CardSensors(read_topology(str(tree.root)).cards[0])
    return lambda in_use=False: card.read(in_use)[0][1]


def refuse(monkeypatch, module, ending, number):
    """Only a driver can fail a read like this."""
    real = module.read_bytes

    def read_bytes(path):
        if path.endswith(ending):
            raise OSError(number, os.strerror(number))
        return real(path)

    monkeypatch.setattr(module, "read_bytes", read_bytes)


def test_readings_follow_the_files(bench):
    tree = AmdTree.build(bench.sysfs, cards=2)
    first, second = bench.watch()
    assert (first.name, first.card, second.index) == ("AMD Radeon PRO W7900", "0000:21:00.0", 1)
    assert (first.busy_pct, first.vram_used, first.vram_total) == (0, 2 * GIB, 45 * GIB)
    assert (first.power_w, first.power_cap_w, first.temperature_c, first.shared_load) == (18, 295, 41, False)
    tree.set_load(87, gpu=1)
    bench.until(lambda: [gpu.busy_pct for gpu in bench.watcher.gpus] == [0, 87])
    tree.write(tree.card() / "mem_busy_percent", 30)
    bench.until(lambda: bench.watcher.gpus[0].memory_busy_pct == 30)
    assert not bench.notices


def test_partitions_share_their_cards_load(bench):
    AmdTree.build(bench.sysfs, cards=8, partitions=8).set_load(70, gpu=19)
    gpus = bench.watch()
    assert len(gpus) == 64
    assert all(gpu.shared_load for gpu in gpus)
    assert [gpu.index for gpu in gpus if gpu.busy_pct == 70] == list(range(16, 24))


def test_a_partition_has_its_own_memory_where_the_driver_counts_it(bench):
    tree = AmdTree.build(bench.sysfs, partitions=2)
    tree.write(tree.node(1) / "mem_banks/0/used_memory", 7 * GIB)
    assert [(gpu.vram_used, gpu.vram_total) for gpu in bench.watch()] == [(2 * GIB, 192 * GIB), (7 * GIB, 96 * GIB)]


def test_cards_that_kfd_omits_come_after_rocms(bench):
    tree = AmdTree.build(bench.sysfs, cards=3)
    shutil.rmtree(tree.node(0))
    assert [gpu.card for gpu in bench.watch()] == [tree.address(1), tree.address(2), tree.address(0)]


def test_denied_nodes_are_skipped_as_rocm_skips_them(tree, monkeypatch):
    refuse(monkeypatch, amd_topology, "nodes/1/properties", errno.EPERM)
    assert [(device.ordinal, device.card) for device in devices(tree)] == [(0, tree.address(1))]


def test_a_lone_partition_is_still_shared_and_has_sensors(tmp_path, monkeypatch):
    tree = AmdTree.build(tmp_path / "tree", partitions=2)
    tree.set_load(55)
    refuse(monkeypatch, amd_topology, "nodes/1/properties", errno.EPERM)
    assert [device.partition for device in devices(tree)] == [True]
    assert reader(tree)().busy_pct == 55


@pytest.mark.parametrize("content", [None, "", "N/A", "-1", "101", "\xff", "9" * 5000])
def test_a_missing_or_damaged_load_is_unknown(tree, content):
    (tree.card() / "gpu_busy_percent").unlink()
    if content is not None:
        tree.write(tree.card() / "gpu_busy_percent", content)
    sensors = reader(tree)()
    assert (sensors.busy_pct, sensors.fault, sensors.power_w) == (None, None, 18)


def test_other_files_stand_in_for_those_that_mi300_lacks(tree):
    monitor = tree.card() / "hwmon/hwmon0"
    (monitor / "power1_average").rename(monitor / "power1_input")
    (monitor / "temp1_input").unlink()
    (monitor / "temp2_input").write_bytes(b"55000\n".ljust(4096, b"\0"))
    sensors = reader(tree)()
    assert (sensors.power_w, sensors.temperature_c) == (18, 55)


@pytest.mark.parametrize(("version", "expected"), [((1, 3), (64, 210, None)), ((1, 9), (None, None, None))])
def test_gpu_metrics_fill_gaps_in_versions_that_we_know(tree, version, expected):
    (tree.card() / "gpu_busy_percent").unlink()
    shutil.rmtree(tree.card() / "hwmon")
    (tree.card() / "gpu_metrics").write_bytes(struct.pack("<H2BH10xH4xH96x", 120, *version, 0xFFFF, 64, 210))
    sensors = reader(tree)()
    assert (sensors.busy_pct, sensors.power_w, sensors.temperature_c) == expected


def test_a_card_in_reset_is_not_responding(tree, monkeypatch):
    refuse(monkeypatch, amd_sensors, "gpu_busy_percent", errno.EPERM)
    assert reader(tree)() == Sensors(fault="not responding")


def test_a_sleeping_card_is_idle_and_is_not_asked(bench):
    tree = AmdTree.build(bench.sysfs)
    tree.write(tree.card() / "power/runtime_status", "suspended")
    tree.block()
    (gpu,) = bench.watch(patience_s=10)
    assert (gpu.busy_pct, gpu.power_w, gpu.fault) == (0, None, None)


def test_an_unused_card_is_left_alone_until_it_can_sleep(tree):
    tree.write(tree.card() / "power/control", "auto")
    tree.write(tree.card() / "power/autosuspend_delay_ms", 500_000)
    read = reader(tree)
    assert read().busy_pct == 0
    tree.set_load(50)
    assert read().busy_pct == 0
    assert read(in_use=True).busy_pct == 50


def test_pyamdgpuinfo_gives_what_it_can_and_no_more(bench, monkeypatch, tmp_path):
    (tmp_path / "pyamdgpuinfo.py").write_text(
        "class Card:\n"
        "    name, pci_slot, path = 'Radeon', '0000:21:00.0', '/dev/dri/renderD128'\n"
        "    memory_info = {'vram_size': 8}\n"
        "    query_load, query_vram_usage = staticmethod(lambda: 0.42), staticmethod(lambda: 3)\n"
        "    def query_power(self): raise RuntimeError\n"
        "    query_temperature = query_power\n"
        "detect_gpus, get_gpu = (lambda: 1), (lambda index: Card())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tree = AmdTree.build(bench.sysfs, cards=2)
    for name in ("gpu_busy_percent", "mem_info_vram_used", "hwmon/hwmon0/power1_average"):
        (tree.card() / name).unlink()
    tree.set_load(9, gpu=1)
    first, second = bench.watch()
    assert (first.busy_pct, first.vram_used, first.vram_total, first.power_w) == (42, 3, 45 * GIB, None)
    assert second.busy_pct == 9
