"""The doctor command, as a user runs it."""

import re
import resource
import shutil
import subprocess

import pytest
from gpu_trees import GIB, AmdTree
from harness import MONITOR, linux_only
from nvml_stand_in import MIB

from gputop_tests.cli import main

pytestmark = linux_only


def test_a_healthy_machine_passes_and_stacks_are_really_tried(bench):
    AmdTree.build(bench.sysfs, cards=2)
    code, gpus, checks = bench.doctor("--require-gpus=2")
    assert code == 0
    assert gpus[1].items() >= {"index": 1, "busy_pct": 0, "vram_used": 2 * GIB, "vram_total": 45 * GIB}.items()
    assert {checks[name]["status"] for name in ("gpus", "require-gpus", "gpus-free", "leftover-vram")} == {"ok"}
    if "ptrace was refused" in checks["stacks"]["detail"]:
        pytest.skip("needs ptrace")
    assert checks["stacks"]["status"] == "ok"


def test_no_gpu_is_a_failure_only_when_one_is_required(bench):
    code, gpus, checks = bench.doctor()
    assert (code, gpus, checks["gpus"]["status"]) == (0, [], "warn")
    code, _, checks = bench.doctor(env={"GPUTOP_REQUIRE_GPUS": "1"})
    assert (code, checks["require-gpus"]["status"]) == (1, "fail")


def test_a_wedged_card_fails_and_the_rest_are_still_shown(bench):
    AmdTree.build(bench.sysfs, cards=2, partitions=4).block(4)
    done = bench.project.call([*MONITOR, "doctor", "--sysfs=sysfs", "--require-gpus=8"])
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert lines[:2] == [
        "GPUs 0-3 AMD Instinct MI300X 0000:21:00.0 0% busy 2.0 GiB / 192.0 GiB 140 W 41 C",
        "GPUs 4-7 AMD Instinct MI300X 0000:22:00.0 not responding",
    ]
    assert any(line.startswith("fail require-gpus 4 GPUs responding, 8 required.") for line in lines)


def test_leftovers_are_named(bench):
    tree, leftover = AmdTree.build(bench.sysfs, cards=2), bench.process()
    tree.use(leftover, held=9 * GIB)
    tree.set_load(100)
    tree.set_vram(40 * GIB, gpu=1)
    code, _, checks = bench.doctor()
    assert (code, checks["gpus-free"]["status"], checks["leftover-vram"]["status"]) == (0, "warn", "warn")
    assert f"GPU 0 at 100%, used by pid {leftover} (" in checks["gpus-free"]["detail"]
    assert "holds 9.0 GiB on GPU 0; 40.0 GiB of GPU 1's 45.0 GiB is in use by no" in checks["leftover-vram"]["detail"]


def test_64_devices_do_not_fit_in_1024_descriptors(bench):
    AmdTree.build(bench.sysfs, cards=8, partitions=8)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    code, _, checks = bench.doctor(preexec_fn=limit)
    assert (code, checks["file-descriptors"]["status"]) == (1, "fail")
    assert "ulimit -n 8192" in checks["file-descriptors"]["detail"]
    code, _, checks = bench.doctor(preexec_fn=limit, env={"ROCR_VISIBLE_DEVICES": "0,1"})
    assert (code, checks["file-descriptors"]["status"]) == (0, "ok")


def test_a_driver_mismatch_fails(bench):
    bench.nvidia(init="!18")
    code, _, checks = bench.doctor()
    assert code == 1
    assert "mismatch" in checks["gpus"]["detail"]


def test_mig_instances_are_listed(bench):
    bench.nvidia().add_slice(0, instance=3, memory=(MIB, 2 * MIB), uuid="MIG-77")
    _, (gpu,), checks = bench.doctor(env={"CUDA_VISIBLE_DEVICES": "MIG-77"})
    assert gpu["mig_instances"] == [{"id": 3, "vram_used": MIB, "vram_total": 2 * MIB}]
    assert checks["visible-devices"]["status"] == "ok"
    assert "NVIDIA driver 590.48.01, CUDA driver 13.1" in checks["versions"]["detail"]


@pytest.mark.parametrize(("option", "words"), [("--sysfs=nowhere", "does not exist"), ("--require-gpus=x", "whole")])
def test_bad_input_is_explained(project, monkeypatch, capsys, option, words):
    monkeypatch.chdir(project.folder)
    assert main(["doctor", option]) == 2
    out, err = capsys.readouterr()
    assert out == "" and words in err


def test_a_refusal_of_ptrace_comes_with_its_remedy(bench):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    # No process that loads this can be traced, except with CAP_SYS_PTRACE, which it keeps from its children.
    source = """
        #include <linux/capability.h>
        #include <sys/prctl.h>
        __attribute__((constructor)) static void refuse(void) {
            prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0);
            prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
        }
    """
    library = bench.project.folder / "refuse.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, bench.project.write("refuse.c", source)], check=True)
    code, _, checks = bench.doctor(env={"LD_PRELOAD": str(library)})
    assert (code, checks["stacks"]["status"]) == (0, "warn")
    assert re.search("ptrace was refused.*(SYS_PTRACE|ptrace_scope)", checks["stacks"]["detail"])
