"""Other programs on the machine, each started by name. It writes NAME.ready when it is set up."""

import fcntl
import http.server
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

SLOW_S = 6


def ready(value=""):
    Path(f"{sys.argv[1]}.draft").write_text(str(value))
    os.rename(f"{sys.argv[1]}.draft", f"{sys.argv[1]}.ready")


def compute(seconds=SLOW_S):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(100))


def until_asked():
    while not Path(f"{sys.argv[1]}.asked").exists():
        time.sleep(0.05)


def accept_one():
    server = socket.create_server(("127.0.0.1", 0))
    ready(server.getsockname()[1])
    return server.accept()[0]


def idle_record_lock():
    with open("record.lock", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        ready()
        threading.Event().wait()


def inherited_lock():
    """The process that took the lock is gone, and its child has it."""
    with open("inherited.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fork() == 0:
            ready(os.getpid())
            signal.pause()


def deaf_unix_server():
    server = socket.create_server("deaf.socket", family=socket.AF_UNIX)
    ready()
    signal.pause()
    server.close()


def stuck_http_server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            threading.Event().wait()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    ready(server.server_port)
    server.serve_forever()


def lock_holder_with_busy_child():
    with open("build.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        ready()
        until_asked()
        if os.fork() == 0:
            compute()
            os._exit(0)
        os.wait()


def lock_file_owner():
    with open("baton.lock", "w"):
        ready()
        until_asked()
        compute()
    os.unlink("baton.lock")


def sleepy_server():
    client = accept_one()
    time.sleep(SLOW_S)
    client.sendall(b"!")


second_sleepy_server = sleepy_server


def busy_server():
    client = accept_one()
    compute()
    client.sendall(b"!")


def endless_server():
    with accept_one():
        compute(600)


def proxy():
    client = accept_one()
    upstream = socket.create_connection(("127.0.0.1", int(Path("busy_server.ready").read_text())))
    client.sendall(upstream.recv(1))


def trickle():
    client = accept_one()
    for _ in range(SLOW_S * 5):
        client.sendall(bytes(4096))
        time.sleep(0.2)


def drip():
    client = accept_one()
    for _ in range(SLOW_S * 2):
        client.sendall(b".")
        time.sleep(0.5)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
