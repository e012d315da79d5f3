"""Each test is quiet for several times --hang-after, and then passes."""

import asyncio
import ctypes
import fcntl
import hashlib
import multiprocessing
import os
import queue
import sched
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path

from outside import SLOW_S, compute

NAPPING_SHELL = f"for _ in $(seq {SLOW_S * 4}); do sleep 0.25; done"
fork = multiprocessing.get_context("fork")


def connect(name, timeout=None):
    return socket.create_connection(("127.0.0.1", int(Path(f"{name}.ready").read_text())), timeout)


def poll_until(end):
    while time.monotonic() < end:
        time.sleep(0.25)


def nap(_=None):
    time.sleep(0.25)


def test_sleep():
    time.sleep(SLOW_S)


def test_sleeps_on_different_lines():
    never = threading.Event()
    never.wait(SLOW_S / 3)
    never.wait(SLOW_S / 3)
    never.wait(SLOW_S / 3)


def test_asyncio_sleep():
    asyncio.run(asyncio.sleep(SLOW_S))


def test_child_sleeps():
    subprocess.run(["sleep", str(SLOW_S)], check=True)


def test_timeout_ends_a_stuck_command():
    never_written, _ = os.pipe()
    assert subprocess.run(["timeout", "-k", "1", f"{SLOW_S}s", "cat"], stdin=never_written).returncode == 124


def test_native_socket_timeout():
    ours, _theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", SLOW_S, 0))
    assert ctypes.CDLL(None).recv(ours.fileno(), ctypes.create_string_buffer(1), 1, 0) == -1


def test_thread_computes():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute).result()


def test_grandchild_computes():
    subprocess.run(["sh", "-c", f"{sys.executable} -c 'import outside; outside.compute()'; true"], check=True)


def test_thread_writes_a_file_slowly(tmp_path):
    def write():
        with open(tmp_path / "data", "wb", buffering=0) as file:
            for _ in range(SLOW_S * 4):
                file.write(bytes(8192))
                nap()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()


def test_lock_holders_child_works():
    Path("lock_holder_with_busy_child.asked").touch()
    with open("build.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def test_lock_files_owner_works():
    Path("lock_file_owner.asked").touch()
    while Path("baton.lock").exists():
        time.sleep(0.1)


def test_server_sleeps():
    assert connect("sleepy_server").recv(1) == b"!"


def test_server_behind_a_proxy_works():
    assert connect("proxy").recv(1) == b"!"


def test_download():
    assert len(connect("trickle").makefile("rb").read()) == SLOW_S * 5 * 4096


def test_drip_with_a_socket_timeout():
    assert len(connect("drip", timeout=5).makefile("rb").read()) == SLOW_S * 2


def test_lines_trickle_down_a_pipe():
    with subprocess.Popen(f"for n in $(seq {SLOW_S * 2}); do echo $n; sleep 0.5; done", shell=True, stdout=-1) as child:
        assert len(list(child.stdout)) == SLOW_S * 2


def test_one_long_native_call():
    began = time.process_time()
    hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 100_000)
    hashlib.pbkdf2_hmac("sha256", b"key", b"salt", int(50_000 * SLOW_S / (time.process_time() - began)))


def test_loop_that_only_counts_in_an_attribute():
    counter = types.SimpleNamespace(turns=0, going=True)
    threading.Timer(SLOW_S, setattr, [counter, "going", False]).start()
    while counter.going:
        counter.turns += 1


def test_loop_that_only_changes_registers():
    data, end = bytes(1 << 26), time.monotonic() + SLOW_S
    while time.monotonic() < end:
        hashlib.sha256(data)


def test_sleep_is_stopped_and_continued():
    with subprocess.Popen(["sleep", str(SLOW_S)]) as child:
        time.sleep(0.5)
        child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        child.send_signal(signal.SIGCONT)


# From outside, the rest cannot be told from a loop that will never end. They may be suspects, but never hangs.


def test_unclear_timer_ends_the_wait():
    done = threading.Event()
    threading.Timer(SLOW_S, done.set).start()
    assert done.wait()


def test_unclear_stopped_child_is_resumed():
    child = subprocess.Popen(["sh", "-c", "kill -STOP $$"])
    threading.Timer(SLOW_S, os.kill, (child.pid, signal.SIGCONT)).start()
    assert child.wait() == 0


def test_unclear_countdown_with_no_comparison():
    def count(left):
        while left:
            time.sleep(0.25)
            left -= 1
        done.set()

    done = threading.Event()
    threading.Thread(target=count, args=[SLOW_S * 4]).start()
    assert done.wait()


def test_unclear_asyncio_ticks():
    async def tick():
        for _ in range(SLOW_S * 4):
            await asyncio.sleep(0.25)

    asyncio.run(tick())


def test_unclear_event_used_as_a_sleep():
    never = threading.Event()
    for _ in range(SLOW_S * 4):
        never.wait(0.25)


def test_unclear_waits_in_a_comprehension():
    never = threading.Event()
    assert not any(never.wait(0.25) for _ in range(SLOW_S * 4))


def test_unclear_child_program_has_a_timer():
    with open("held.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert subprocess.run(["flock", "--timeout", str(SLOW_S), "held.lock", "true"]).returncode == 1


def test_unclear_child_program_expects_an_alarm():
    script = f"from signal import *; signal(SIGALRM, lambda *_: exit()); alarm({SLOW_S}); input()"
    never_written, _ = os.pipe()
    subprocess.run([sys.executable, "-c", script], stdin=never_written, check=True)


def test_unclear_thread_polls_then_signals():
    done = threading.Event()

    def poll():
        for _ in range(SLOW_S * 4):
            nap()
        done.set()

    threading.Thread(target=poll, daemon=True).start()
    assert done.wait()


def test_unclear_thread_polls_then_calls_back():
    def poll(callback):
        for _ in range(SLOW_S * 4):
            nap()
        callback()

    done = threading.Event()
    threading.Thread(target=poll, args=[done.set], daemon=True).start()
    assert done.wait()


def test_unclear_timer_is_set_again_until_it_signals():
    def tick(left):
        if left:
            threading.Timer(0.25, tick, [left - 1]).start()
        else:
            done.set()

    done = threading.Event()
    tick(SLOW_S * 4)
    assert done.wait()


def test_unclear_scheduler_signals_last():
    scheduler, done = sched.scheduler(), threading.Event()
    for turn in range(SLOW_S * 4):
        scheduler.enter(turn / 4, 0, int)
    scheduler.enter(SLOW_S, 0, done.set)
    threading.Thread(target=scheduler.run).start()
    assert done.wait()


def test_unclear_dispatch_loop_signals_from_another_function():
    def step():
        if time.monotonic() > end:
            done.set()

    def dispatch():
        while not done.is_set():
            time.sleep(0.25)
            step()

    end, done = time.monotonic() + SLOW_S, threading.Event()
    threading.Thread(target=dispatch).start()
    assert done.wait()


def test_unclear_lock_holder_polls():
    def hold():
        with lock:
            poll_until(time.monotonic() + SLOW_S)

    lock = threading.Lock()
    threading.Thread(target=hold).start()
    while not lock.locked():
        time.sleep(0.01)
    with lock:
        pass


def test_unclear_thread_runs_a_shell_loop_then_meets_the_test():
    def prepare():
        subprocess.run(NAPPING_SHELL, shell=True)
        both.wait()

    both = threading.Barrier(2)
    threading.Thread(target=prepare).start()
    both.wait()


def test_unclear_thread_writes_as_it_leaves_its_loop():
    def poll():
        while True:
            time.sleep(0.25)
            if time.monotonic() > end:
                os.write(writer, b"x")
                break

    end, (reader, writer) = time.monotonic() + SLOW_S, os.pipe()
    threading.Thread(target=poll).start()
    assert os.read(reader, 1)


def test_unclear_child_polls_then_opens_a_fifo():
    os.mkfifo("late.fifo")
    with subprocess.Popen(f"{NAPPING_SHELL}; echo x > late.fifo", shell=True):
        assert Path("late.fifo").read_text()


def test_unclear_child_polls_then_connects():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connects = f"{NAPPING_SHELL}; : > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        with subprocess.Popen(["bash", "-c", connects]):
            server.accept()[0].close()


def test_unclear_pool_task_polls_then_calls_back():
    finished = threading.Event()
    with fork.Pool(1) as pool:
        pool.apply_async(poll_until, [time.monotonic() + SLOW_S], callback=lambda _: finished.set())
        finished.wait()


def test_unclear_asyncio_child_polls():
    async def run():
        return await (await asyncio.create_subprocess_shell(NAPPING_SHELL)).wait()

    assert asyncio.run(run()) == 0


def test_unclear_full_queues_consumer_polls():
    def consume():
        while True:
            poll_until(jobs.get())

    jobs = queue.Queue(1)
    threading.Thread(target=consume, daemon=True).start()
    for end in (time.monotonic() + SLOW_S, 0, 0):
        jobs.put(end)


def test_unclear_asyncio_thread_runs_a_shell_loop():
    asyncio.run(asyncio.to_thread(subprocess.run, NAPPING_SHELL, shell=True, capture_output=True))


def test_unclear_event_loop_in_a_thread_signals_last():
    async def poll():
        for _ in range(SLOW_S * 4):
            await asyncio.sleep(0.25)
        done.set()

    done = threading.Event()
    threading.Thread(target=asyncio.run, args=[poll()]).start()
    assert done.wait()


def test_unclear_nested_xdist_worker_polls(tmp_path):
    test = f"import time\ndef test_inner():\n    for _ in range({SLOW_S * 4}):\n        time.sleep(0.25)"
    (tmp_path / "test_inner.py").write_text(test)
    subprocess.run([sys.executable, "-m", "pytest", "-pxdist", "-n1"], cwd=tmp_path, check=True)


def test_unclear_joined_thread_polls():
    def poll():
        end = time.monotonic() + SLOW_S
        while time.monotonic() < end:
            nap()

    thread = threading.Thread(target=poll)
    thread.start()
    thread.join()


def test_unclear_slow_producer():
    items = queue.Queue()

    def produce():
        for item in range(SLOW_S * 4):
            nap()
            items.put(item)

    threading.Thread(target=produce, daemon=True).start()
    while items.get() < SLOW_S * 4 - 1:
        pass


def test_unclear_thread_pool_of_naps():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(nap, range(SLOW_S * 8)))


def test_unclear_process_pool_of_naps():
    with fork.Pool(2) as pool:
        pool.map(nap, range(SLOW_S * 8), chunksize=1)


def test_unclear_shell_loop():
    subprocess.run(NAPPING_SHELL, shell=True, check=True)


def test_unclear_native_thread_waits_for_a_sleepy_server():
    libc, server = ctypes.CDLL(None), connect("second_sleepy_server")
    done = threading.Event()
    # Like a client library's thread, it shows no code of the user's and no call that ends the wait.
    calls = [partial(libc.recv, server.fileno(), ctypes.create_string_buffer(1), 1, 0), done.set]
    threading.Thread(target=list, args=[map(methodcaller("__call__"), calls)]).start()
    assert done.wait()
