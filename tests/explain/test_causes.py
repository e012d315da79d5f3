import pytest
from harness import shared_path
from saved_logs import SERVICES, STUCK, explain, kinds, saved, under


@pytest.mark.parametrize("service", SERVICES)
def test_the_last_silence_and_the_services_ending_are_found(service):
    answer = explain(under(service, saved("pytest-verbose"), silence_s=5 * 3600))
    assert answer["silences"] == [{"seconds": 5 * 3600, "line": 12}]
    assert [(cause["kind"], cause["line"]) for cause in answer["causes"]] == [("job-ended", 13)]
    assert f'The longest silence, 5 h 00 min, follows line 12: "{STUCK}"' in answer["summary"]


def test_only_the_three_longest_silences_are_kept():
    log = "".join(f"10:{minute:02}:00 step {'abcdef'[i]}\n" for i, minute in enumerate((0, 1, 5, 7, 15, 18)))
    assert [(s["seconds"], s["line"]) for s in explain(log)["silences"]] == [(480, 4), (240, 2), (180, 5)]


def test_no_silence_is_claimed_across_untimed_lines_or_between_jobs():
    assert explain("10:00:00 a\nworking\n11:00:00 b\n")["silences"] == []
    assert explain("a\ts\t2025-01-01T10:00:00Z x\nb\ts\t2025-01-01T11:00:00Z y\n")["silences"] == []


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("OSError: [Errno 24] Too many open files: '/dev/kfd'", "descriptors"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x5) on address 0x7f00.", "gpu-fault"),
        ("[ 88.1] amdgpu 0000:03:00.0: amdgpu: ring gfx_0.0.0 timeout, signaled seq=1", "gpu-fault"),
        ("NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.", "gpu-fault"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "gpu-fault"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "out-of-memory"),
        ("write: No space left on device", "disk-full"),
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)", "collective-timeout"),
        ("free(): invalid pointer", "abort"),
        ("run.sh: line 3:  4121 Aborted                 ./suite", "abort"),
        ("terminate called after throwing an instance of 'std::runtime_error'", "abort"),
    ],
)
def test_known_messages(line, kind):
    assert explain(f"starting\n{line}\n")["causes"] == [{"kind": kind, "line": 2, "text": line}]


@pytest.mark.parametrize(
    "log",
    [
        "a.py::test_errors[Too many open files] PASSED\n",
        "+ grep 'Segmentation fault' build.log\n",
        "".join(f"a.py::test_retry[attempt {n}] PASSED\n" for n in range(9)),
        saved("pytest-finished") + "".join(f"Uploaded bytes {n}\n" for n in range(9)),
        "Retrying in 1 s\n" * 4 + saved("pytest-verbose"),
        "".join(f"10:00:00 layer {n} frozen\n" for n in range(9)),
    ],
)
def test_mentions_and_progress_are_no_causes(log):
    assert kinds(log) == []


def test_a_shortage_is_put_before_the_crash_that_follows_it():
    log = "eventfd: Too many open files\ndouble free or corruption (out)\n"
    assert kinds(log) == ["descriptors", "abort"]
    assert "probably its result" in explain(log)["summary"]


def test_a_retry_loop_is_quoted_with_its_step():
    attempts = "".join(f"curl: (7) refused\nWill retry in {2**n} seconds\n" for n in range(4))
    summary = explain(under("jenkins", "+ ./fetch weights\n" + attempts, silence_s=1))["summary"]
    assert 'retry loop, printed 4 times over 6 s in the step "./fetch weights": "Will retry in 1 seconds"' in summary


def test_a_log_that_ends_by_repeating_itself_is_a_loop_whatever_it_says():
    log = under("github", "".join(f"queue depth {n}\nlease held by node{n}\n" for n in range(8)), silence_s=1)
    assert "only repeats, printed 8 times" in explain(log + "Post job cleanup.\n")["summary"]


def test_the_signal_timeout_is_blamed_only_after_a_silence_longer_than_it():
    log = saved("pytest-dots").replace("collected", "timeout: 600.0s\ntimeout method: signal\ncollected")
    assert "pytest-timeout (600 s, signal method)" in explain(under("github", log, silence_s=700))["summary"]
    assert "pytest-timeout" not in explain(under("github", log, silence_s=500))["summary"]


@pytest.mark.parametrize(
    ("report", "test", "words"),
    [
        (0, "testCompareDevIreeF32AgainstHuggingFaceF32", ["40 of 53", "flux_test.py next", "GPU fault"]),
        (1, None, ["dynamic_symbols_test (gtest case NCCLDynamicSymbolsTest.CreateFromSystemLoader)"]),
        (2, "device/intrinsics", ["timed out, in worker 7", "intrinsics.jl:4"]),
        (3, None, ["file descriptors ran out", "corrupted double-linked list", "probably its result"]),
        (4, None, ["retry loop, printed 5 times over 53 s", "pip3 install", "Network is unreachable"]),
    ],
)
def test_the_public_reports(report, test, words):
    answer = explain(sorted(shared_path("reports").glob("*.txt"))[report].read_bytes())
    assert answer["tests"][0].endswith(test) if test else answer["tests"] == []
    assert [word for word in words if word not in answer["summary"]] == []
