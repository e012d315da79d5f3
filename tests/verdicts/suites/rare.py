"""One stuck test for each kind of verdict that the other suites do not give. test_rare.py sets up their world."""

import asyncio
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from gpu_trees import AmdTree

fork = multiprocessing.get_context("fork")
tree = AmdTree("sysfs")


def test_gpu_driver():
    tree.use(gpu=0)
    waits = select.poll()
    waits.register(os.open("/dev/dri/renderD128", os.O_CREAT), select.POLLPRI)
    waits.poll()


def test_gpu_shared():
    tree.use(gpu=1)
    tree.use(os.getppid(), gpu=1)
    tree.set_load(90, gpu=1)
    threading.Event().wait()


def test_gpu_unknown():
    tree.use(gpu=2)
    (tree.card(2) / "gpu_busy_percent").unlink()
    threading.Event().wait()


def test_gpu_fault():
    tree.use(gpu=3)
    tree.block(gpu=3)
    threading.Event().wait()


def test_idle_pool():
    fork.Pool(1).apply(os._exit, [1])


def rank(number):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
    dist.recv(torch.zeros(1), 0) if number else dist.barrier()


def test_collective_mismatch():
    ranks = [fork.Process(target=rank, args=[number]) for number in (0, 1)]
    for step in ("start", "join"):
        for each in ranks:
            getattr(each, step)()


def test_child():
    subprocess.run([sys.executable, "-c", "import threading; threading.Event().wait()"])


def test_blocked():
    signal.pause()


def test_renewed_wait():
    import fsspec.asyn

    async def never():
        await asyncio.Event().wait()

    fsspec.asyn.sync(fsspec.asyn.get_loop(), never)


def test_remote_wait():
    socket.create_connection(("192.0.2.2", 80), 3600)


def test_io_wait():
    server = socket.create_server("full.socket", family=socket.AF_UNIX, backlog=0)
    while server:
        socket.socket(socket.AF_UNIX).connect("full.socket")


def test_busy_peer():
    def listen(peer):
        while not select.select([peer], [], [], 0.1)[0]:
            pass

    peer = socket.create_connection(("127.0.0.1", int(Path("endless_server.ready").read_text())))
    threading.Thread(target=listen, args=[peer], daemon=True).start()
    threading.Event().wait()


def test_exit_thread():
    threading.Thread(target=threading.Event().wait).start()
