"""Whatever a driver or a tool prints, a parser gives a sound value or none."""

import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.model.text import one_line
from gputop_tests.sources.gpus import debuggers, nccl_ras, readings, sysfs
from gputop_tests.sources.gpus.drivers.amd_fdinfo import parse_fdinfo
from gputop_tests.sources.gpus.drivers.amd_sensors import parse_metrics
from gputop_tests.sources.gpus.drivers.amd_topology import parse_ids, parse_properties
from gputop_tests.sources.gpus.drivers.apple import parse_ioreg
from gputop_tests.sources.gpus.visibility import HIP, ROCR, select
from gputop_tests.sources.host.kernel_log import MAX_LINE_CHARACTERS, recognise
from gputop_tests.sources.stacks.mac_sample import MAX_FRAMES, parse_report

# Hypothesis takes seconds to start in each process.
pytestmark = pytest.mark.xdist_group("parsers")
seeded = settings(max_examples=60)
NOISE = st.text(max_size=8) | st.sampled_from(["\n", " ", "0", "7", "101", "9" * 5000, "\u00b2", "\0"])


def mixed(*fragments):
    return st.lists(st.sampled_from(fragments) | NOISE, max_size=25).map("".join)


@seeded
@given(mixed("\nsimd_count ", "\ndomain "), st.integers(0, 2**64))
def test_properties(noise, number):
    properties = parse_properties(f"{noise}\nunique_id {number}")
    assert properties["unique_id"] == number
    assert min(properties.values()) >= 0


@seeded
@given(mixed("\npasid:\t", "\ndrm-memory-vram:\t", " KiB", "\ndrm-engine-gfx:\t", " ns"), st.integers(0, 2**40))
def test_fdinfo(noise, kib):
    assert parse_fdinfo(f"{noise}\ndrm-resident-vram:\t{kib} KiB").vram_bytes == kib * 1024


@seeded
@given(mixed("\n744C,\t", "C8,\t", "#"))
def test_libdrm_ids(noise):
    assert parse_ids(f"{noise}\n73BF,\tC0,\tCard, large")[0x73BF, 0xC0] == "Card, large"


@seeded
@given(st.sampled_from([b"", b"x\0\1\3", b"x\0\2\1", b"x\0\3\0"]), st.binary(max_size=8) | st.binary(min_size=40))
def test_gpu_metrics(header, body):
    assert parse_metrics(header + body).busy_pct in (None, *range(101))


@seeded
@given(mixed("\n+-o ", '"model" = "', '"', '"Device Utilization %"=', '"fLastSubmissionPID"='))
def test_ioreg(text):
    assert all(found.sensors.busy_pct in (None, *range(101)) for found in parse_ioreg(text))


@seeded
@given(mixed("\n    5 Thread_", "\n    + 5 ", "\n    +   5 ", "  (in ", ")", "]  a.c:"))
def test_sample_report(text):
    assert all(frame.native for stack in parse_report(f"Call graph:\n{text}", 1) for frame in stack.frames)


@seeded
@given(mixed(f"\0{ROCR}=", f"\0{HIP}=", ",", "1", "GPU-", "MIG-GPU-", "\0SECRET=x"))
def test_visible_devices(text):
    variables = dict(entry.partition("=")[::2] for entry in text.split("\0"))
    devices = [readings.Device(str(n), "", readings.AMD, ordinal=n, uuids=(f"GPU-{n}",)) for n in range(3)]
    chosen = select(devices, readings.AMD, variables).devices
    assert len(set(chosen)) == len(chosen)


@seeded
@given(
    mixed("Killed process 5 (", ")", "NVRM: Xid (PCI:0000:41:00): 8,", "pid=5, name=", "GPU reset begin", "process ")
)
def test_kernel_lines(line):
    message = recognise(line)
    assert message is None or (message.summary.isascii() and message.summary == one_line(message.summary, 200))


@seeded
@given(st.lists(st.binary()), st.integers(1, 40))
def test_messages_survive_being_split_anywhere(messages, step):
    data, buffer, received = b"".join(map(readings.pack, messages)), bytearray(), []
    for start in range(0, len(data), step):
        buffer += data[start : start + step]
        received += readings.unpack(buffer)
    assert (received, buffer) == (messages, b"")


def test_size_limits(tmp_path):
    (tmp_path / "huge").write_text("x" * 10 * sysfs.MAX_FILE_BYTES)
    assert len(sysfs.read_text(str(tmp_path / "huge"))) == sysfs.MAX_FILE_BYTES
    assert recognise(" " * MAX_LINE_CHARACTERS + "GPU reset begin") is None
    deep = "".join(f"\n{' ' * (6 + depth)}1 f{depth}  (in x)" for depth in range(2 * MAX_FRAMES))
    (stack,) = parse_report(f"Call graph:\n    1 Thread_1{deep}", 1)
    assert (len(stack.frames), stack.frames[0].function) == (MAX_FRAMES, f"f{2 * MAX_FRAMES - 1}")


def test_nccls_status_gives_the_ranks_behind_and_no_host():
    status = """
        Rank 9 -- GPU 1 managed by process 9 on node 10.1.2.3
        #0-0 (27a0) MISMATCH
          Communicator ranks have different AllGather operation counts
          6 ranks have launched up to operation 41
          2 ranks have launched up to operation 40
          Rank 2 -- GPU 2 managed by process 12 on node 10.1.2.3
          Rank 5 -- GPU 5 managed by process 15 on node 10.1.2.3
    """
    assert nccl_ras.telling_lines(status)[1:] == [
        "6 ranks have launched up to operation 41",
        "2 ranks have launched up to operation 40: 2, 5",
    ]


def test_a_silent_ras_service_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert nccl_ras.ask(f"127.0.0.1:{server.getsockname()[1]}", 0.2) == []


def test_rocgdbs_waves_name_their_kernel_once():
    waves = """
      1    Thread 0x7f (LWP 41) "python" 0x00007f in ioctl () from /lib/libc.so.6
      7    AMDGPU Wave 1:2:1:1 (0,0,0)/0 "scan" 0x00007f0b in scan<8>(int*) () from memory://41
    * 8    AMDGPU Wave 1:2:1:2 (1,0,0)/0 "scan" scan<8> (n=...) at scan.hip:8
    """
    assert debuggers.kernels_in(debuggers.ROCGDB, waves) == ["scan<8>"]
