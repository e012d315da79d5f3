"""Real GPU work, stuck and healthy. Every kernel and callback ends by itself within a minute."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

WORK_S, STUCK_S = 12, 50
PREFIX, DRIVER = ("hip", "libamdhip64.so") if torch.version.hip else ("cu", "libcuda.so.1")
callbacks = []


@pytest.fixture(autouse=True)
def matrix():
    matrix = torch.rand(4096, 4096, device="cuda")
    (matrix @ matrix)[0, 0].item()
    return matrix


def launch_kernel(seconds):
    if not hasattr(launch_kernel, "cycles_per_s"):
        for _ in range(2):
            began = time.monotonic()
            torch.cuda._sleep(10**8)
            torch.cuda.synchronize()
            launch_kernel.cycles_per_s = 10**8 / (time.monotonic() - began)
    torch.cuda._sleep(int(seconds * launch_kernel.cycles_per_s))


def block_the_stream(action):
    callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: action() and None))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert getattr(ctypes.CDLL(DRIVER), f"{PREFIX}LaunchHostFunc")(stream, callbacks[-1], None) == 0


def wait_for_a_fence():
    import iree.runtime as iree

    iree.HalFence.create_at(iree.get_device("local-task").create_semaphore(0), 1).wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def join_group(rank, ranks, port):
    # NCCL only lets ranks share a GPU if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    dist.all_reduce(torch.ones(8, device="cuda"))
    torch.cuda.synchronize()


def rank_main(rank, port):
    join_group(rank, 2, port)
    if rank == 1:
        threading.Event().wait(STUCK_S)
    dist.all_reduce(torch.ones(8, device="cuda"))
    torch.cuda.synchronize()


def not_done():
    """A condition with no variable that changes, which is the hardest loop to tell from one long wait."""
    end = time.monotonic() + WORK_S
    return lambda: time.monotonic() < end


def test_training_loop():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimizer, batch, going = torch.optim.SGD(model.parameters(), 1e-4), torch.rand(8192, 4096).cuda(), not_done()
    while going():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()


@pytest.mark.parametrize("seconds", [0.02, 1])
def test_loop_of_synchronised_kernels(seconds):
    going = not_done()
    while going():
        launch_kernel(seconds)
        torch.cuda.synchronize()


def test_loop_of_blocking_waits():
    event, going = torch.cuda.Event(blocking=True), not_done()
    while going():
        launch_kernel(0.5)
        event.record()
        event.synchronize()


def test_paced_kernels():
    going = not_done()
    while going():
        launch_kernel(0.03)
        time.sleep(0.1)


def test_copies():
    host, going = torch.empty(2**30, dtype=torch.uint8).pin_memory(), not_done()
    device = host.cuda()
    while going():
        device.copy_(host)


def test_jit_compile():
    cupy = pytest.importorskip("cupy")
    steps = "".join(f"x = sinf(x * {step}.5f) + powf(x, y[{step % 7}]);" for step in range(300))
    source = f'extern "C" __global__ void run(float *y) {{ float x = {time.time()}f; {steps} y[0] = x; }}'
    cupy.RawKernel(source, "run").compile()


def test_unclear_queue_of_copies():
    host = torch.empty(2**30, dtype=torch.uint8).pin_memory()
    device, began = host.cuda(), time.monotonic()
    device.copy_(host)
    for _ in range(int(WORK_S / (time.monotonic() - began))):
        device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()


def test_unclear_slow_host_callback():
    block_the_stream(lambda: time.sleep(WORK_S))
    torch.cuda.synchronize()


def test_fence_beside_a_context():
    wait_for_a_fence()


def test_fence_beside_an_nccl_group(matrix):
    join_group(0, 1, free_port())
    dist.all_reduce(matrix, group=dist.new_group([0]))
    torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda")).sum().backward()
    wait_for_a_fence()


def test_fence_after_torch_compile(matrix):
    torch.compile(lambda values: values.sin().sum())(matrix).item()
    wait_for_a_fence()


def test_fence_after_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    jax.jit(lambda values: values @ values)(jax.numpy.ones((512, 512))).block_until_ready()
    wait_for_a_fence()


def test_synchronise_on_a_blocked_stream():
    block_the_stream(lambda: threading.Event().wait(STUCK_S))
    torch.cuda.current_stream().synchronize()


def test_item_on_a_blocked_stream(matrix):
    block_the_stream(lambda: threading.Event().wait(STUCK_S))
    matrix[0, 0].item()


def test_long_kernel():
    launch_kernel(STUCK_S)
    torch.cuda.synchronize()


def test_rank_never_joins():
    port = free_port()
    commands = ([sys.executable, "-c", f"import test_it; test_it.rank_main({rank}, {port})"] for rank in (0, 1))
    for rank in [subprocess.Popen(command) for command in commands]:
        rank.wait()
