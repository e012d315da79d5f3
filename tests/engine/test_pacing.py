"""Workers that keep passing boundaries are left unread, and nothing that matters is missed for that."""

import json

import pytest
from gpu_trees import AmdTree
from harness import PYTEST, linux_only, wait_for, with_patch

pytestmark = linux_only

# As late in a long run, the recording wants no sample. Each reading of a process's counters leaves a line.
COUNTING = """
from gputop_tests.recording import writer
from gputop_tests.sources import process_table
writer.DENSE_FOR_S, writer.THIN_EVERY_S = 0, 1e6
read_counters, log = process_table.read_counters, open("readings", "a", buffering=1)
process_table.read_counters = lambda process, before: print(process.pid, file=log) or read_counters(process, before)
"""
# It passes tests until it is told what to do next.
SUITE = """
    import os, resource, signal, threading, time, pytest
    from gpu_trees import AmdTree

    @pytest.mark.parametrize("turn", range(900))
    def test_it(turn):
        AmdTree("sysfs").use()
        time.sleep(0.2)
        if os.path.exists("next"):
            step = open("next").read()
            os.unlink("next")
            exec(step)
"""


@pytest.fixture
def moving(project):
    """Starts a run, and returns its worker's pid once many ticks in a row have left that worker unread."""

    def start(*options):
        AmdTree.build(project.folder / "sysfs")
        AmdTree.install(project.folder)
        project.write("test_it.py", SUITE)
        with_patch(project, COUNTING, "--hang-after=12", *options, "--", *PYTEST, "-n1")
        project.first("test_end")
        workers = {each["worker"]: str(each["pid"]) for each in project.events("worker_start")}
        # The controller is read on every tick.
        wait_for(lambda: project.read("readings").split()[-3:] == [workers["controller"]] * 3, "ticks that skip gw0")
        return int(workers["gw0"])

    return start


def tell(project, step):
    project.write("next.draft", step).rename(project.folder / "next")


def test_its_hang_is_judged_beside_fresh_gpu_readings(project, moving):
    moving()
    AmdTree(project.folder / "sysfs").write(AmdTree(project.folder / "sysfs").card() / "mem_info_vram_used", 12345)
    tell(project, "print('last words'); threading.Event().wait()")
    hang = project.first("hang", "suspect")
    assert (hang["type"], hang["kind"], hang["gpus"][0]["vram_used"]) == ("hang", "futex-gpu-idle", 12345)
    assert "last words" in project.read(f"out/{hang['evidence']}")


def test_it_is_warned_of_its_file_limit_and_its_crash_is_explained(project, moving):
    pid = moving()
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)); [os.dup(0) for _ in range(160)]"
    tell(project, limit)
    wait_for(lambda: any(each["kind"] == "file-limit" for each in project.events("warning")), "the warning")
    tell(project, "os.write(2, b'corrupted double-linked list\\n'); os.abort()")
    crash = project.first("crash")
    assert (crash["pid"], crash["signal"]) == (pid, 6)
    assert "corrupted double-linked list" in json.dumps(crash)
