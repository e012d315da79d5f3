"""Tests in processes that look like CUDA's and NCCL's. Each has a made-up card of its own."""

import ctypes
import os
import socket
import threading
import time

import pytest
from gpu_trees import AmdTree

WORK_S = 8
FOR_EVER, A_WHILE = ctypes.c_double(1e9), ctypes.c_double(WORK_S)
cuda, nccl, torch, hsa, other = (
    ctypes.CDLL(os.path.abspath(name))
    for name in ("libcuda.so.1", "libnccl.so.2", "libtorch_cuda.so", "libhsa-runtime64.so.1", "libother.so")
)
tree = AmdTree("sysfs")
RAS_STATUS = b"""Communicator ranks have different AllReduce operation counts
  Rank 0 has launched up to operation 8 -- GPU 0 managed by process 41 on node 10.1.2.3
  Rank 1 has launched up to operation 7 -- GPU 1 managed by process 42 on node 10.1.2.3
"""


@pytest.fixture(autouse=True)
def card(request):
    card = [name for name in globals() if name.startswith("test_")].index(request.node.name)
    tree.use(gpu=card)
    cuda.start_service(b"cuda-EvtHandlr", os.eventfd(0), 100)
    cuda.start_service(b"", os.eventfd(0), 1000)
    yield card
    tree.set_load(0, gpu=card)
    tree.release()


def listener():
    return socket.create_server(("127.0.0.1", 0)).detach()


def start_a_process_group():
    nccl.start_service(b"", listener(), 500)
    torch.start_service(b"pt_nccl_watchdg", -1, 100)
    torch.start_service(b"pt_nccl2_hbmon", -1, 1000)
    # The nccl2 backend's watchdog has no name.
    torch.start_service(b"", -1, 1000)
    torch.start_service(b"pt_tcpstore_uv", listener(), -1)


def launch_and_wait(length):
    cuda.cuLaunchKernel(length)
    cuda.cuStreamSynchronize()


def wait_natively():
    """The process has to be killed, so the next test does not inherit its threads."""
    ctypes.CDLL(None).pthread_cond_wait(ctypes.create_string_buffer(64), ctypes.create_string_buffer(64))


def test_synchronise_beside_an_idle_gpu():
    start_a_process_group()
    launch_and_wait(FOR_EVER)


def test_fence_while_another_thread_synchronises():
    threading.Thread(target=launch_and_wait, args=[FOR_EVER], daemon=True).start()
    threading.Event().wait()


def test_fence_beside_housekeeping_threads():
    start_a_process_group()
    # ROCr's event thread spins, and the user has named the exporter.
    hsa.start_service(b"", -1, 0)
    other.start_service(b"metrics-exporter-thread", -1, 100)
    wait_natively()


def test_fence_beside_an_unknown_thread():
    other.start_service(b"", -1, 100)
    wait_natively()


def test_endless_kernel_at_full_power(card):
    tree.set_load(100, gpu=card)
    launch_and_wait(FOR_EVER)


def test_stuck_collective(card):
    def answer(server):
        while True:
            with server.accept()[0] as client, client.makefile("rwb", 0) as stream:
                while b"STATUS" not in stream.readline():
                    stream.write(b"OK\n")
                stream.write(RAS_STATUS)

    start_a_process_group()
    server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2])))
    threading.Thread(target=answer, args=[server], daemon=True).start()
    tree.set_load(100, watts=30, gpu=card)
    launch_and_wait(FOR_EVER)


def test_loop_at_idle_power_in_which_no_variable_changes(card):
    tree.set_load(100, watts=30, gpu=card)
    end, length = time.monotonic() + WORK_S, ctypes.c_double(0.5)
    while time.monotonic() < end:
        cuda.cuLaunchKernel(length)
        cuda.cuStreamSynchronize()


def test_native_loop(card):
    tree.set_load(100, gpu=card)
    other.run_native_loop(A_WHILE, cuda.cuLaunchKernel, cuda.cuStreamSynchronize)


def test_compile_in_the_driver():
    cuda.cuModuleLoadData(A_WHILE)
