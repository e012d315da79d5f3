"""Each test hangs for good."""

import asyncio
import ctypes
import fcntl
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

libc = ctypes.CDLL(None)
fork = multiprocessing.get_context("fork")


def background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def heartbeat():
    while True:
        print("alive at", time.time(), flush=True)
        time.sleep(0.05)


def test_native_lock_cycle():
    first, second, both = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64), threading.Barrier(2)

    def take(one, other):
        libc.pthread_mutex_lock(one)
        both.wait()
        libc.pthread_mutex_lock(other)

    background(lambda: take(second, first))
    take(first, second)


def test_python_lock_cycle():
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(one, other):
        with one:
            both.wait()
            with other:
                pass

    background(lambda: take(second, first))
    take(first, second)


def test_mutex_owner_exited():
    mutex = ctypes.create_string_buffer(64)
    background(lambda: libc.pthread_mutex_lock(mutex)).join()
    libc.pthread_mutex_lock(mutex)


def test_another_thread_is_stuck_with_the_gil():
    def hold():
        mutex = ctypes.create_string_buffer(64)
        time.sleep(0.1)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    background(hold)
    time.sleep(0.3)


def test_queue_beside_a_heartbeat():
    background(heartbeat)
    queue.Queue().get()


def test_event_beside_a_timer_that_only_beats():
    def beat():
        Path("alive").touch()
        threading.Timer(0.25, beat).start()

    beat()
    never = threading.Event()
    never.wait()


def test_event_beside_an_open_listener():
    background(socket.create_server(("127.0.0.1", 0)).accept)
    threading.Event().wait()


def test_join_beside_a_heartbeat():
    def stuck():
        threading.Event().wait()

    background(heartbeat)
    background(stuck).join()


def test_timed_wait_made_again():
    done = threading.Event()
    while not done.wait(0.2):
        pass


def test_distant_timeout():
    threading.Event().wait(3600)


def test_future_of_a_stuck_task():
    def task():
        queue.Queue().get()

    ThreadPoolExecutor(2).submit(task).result()


def test_event_loop():
    asyncio.run(asyncio.Event().wait())


def test_child_reads_what_is_never_written():
    subprocess.Popen(["cat"], stdin=subprocess.PIPE).wait()


def test_child_fills_its_pipe():
    subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()


def test_child_is_stopped():
    subprocess.run(["sh", "-c", "kill -STOP $$"])


def test_daemon_keeps_the_pipe():
    daemon = [sys.executable, "-c", "import signal; signal.pause()"]
    subprocess.run(["sh", "-c", '"$@" &', "sh", *daemon], stdout=subprocess.PIPE)


def test_daemon_with_no_trace_of_its_worker():
    environment = {"HARNESS_TOKEN": os.environ["HARNESS_TOKEN"]}
    daemon = [sys.executable, "-c", "import signal; signal.pause()"]
    subprocess.run(["/bin/sh", "-c", '"$@" &', "sh", *daemon], stdout=subprocess.PIPE, env=environment)


def test_lock_held_across_a_fork():
    lock = threading.Lock()
    lock.acquire()

    def child():
        with lock:
            pass

    process = fork.Process(target=child)
    process.start()
    process.join()


def test_producer_died():
    results = fork.Queue()
    fork.Process(target=os._exit, args=(1,)).start()
    results.get()


def test_record_lock():
    with open("record.lock", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)


def test_inherited_lock():
    with open("inherited.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def test_server_never_accepts():
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("deaf.socket")
        client.recv(1)


def test_server_never_answers():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"http://127.0.0.1:{Path('stuck_http_server.ready').read_text()}/")


def test_join_before_the_queue_is_emptied():
    results = fork.Queue()
    child = fork.Process(target=results.put, args=[bytes(5_000_000)])
    child.start()
    child.join()


def stuck_task():
    threading.Semaphore(0).acquire()


def test_task_is_stuck_in_a_process_pool():
    ProcessPoolExecutor(1, fork).submit(stuck_task).result()


def test_native_wait_for_a_thread_lost_in_a_fork():
    semaphore = ctypes.create_string_buffer(32)
    child = fork.Process(target=libc.sem_wait, args=[semaphore])
    child.start()
    child.join()


def test_timeout_was_ignored():
    never_written, _ = os.pipe()
    subprocess.run(["timeout", "1", "sh", "-c", "trap '' TERM; exec cat"], stdin=never_written)


@pytest.fixture
def blocked_fixture():
    threading.Event().wait()


def test_setup(blocked_fixture):
    pytest.fail("the fixture cannot have returned")


def test_ignores_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Event().wait()


def test_sigterm_ends_the_wait():
    done = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: done.set())
    done.wait()
