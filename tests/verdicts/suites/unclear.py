"""Each test goes on for ever in a way that cannot be told from work."""

import ctypes
import subprocess
import sys
import time

SPIN = "import ctypes; c = ctypes.CDLL(None); x = ctypes.byref(ctypes.c_int()); c.pthread_spin_init(x, 0); "


def test_spin():
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    libc.pthread_spin_lock(lock)


def test_child_spins():
    subprocess.run([sys.executable, "-c", SPIN + "c.pthread_spin_lock(x); c.pthread_spin_lock(x)"])


def test_long_sleep():
    time.sleep(86_400)


def test_stale_lock_file(tmp_path):
    lock_file = tmp_path / "build.lock"
    lock_file.touch()
    while lock_file.exists():
        time.sleep(0.1)


def test_retries():
    for attempt in range(10**6):
        print(f"connection refused, attempt {attempt}", flush=True)
        time.sleep(0.1)
