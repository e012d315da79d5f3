"""What the TUI costs, on a real pseudo-terminal of 200x60, with made-up events except in ``flood``.

    python benchmarks/tui.py [keys] [flood] [cpu] [replay]

keys    the time from a key to its answer, with 192 workers, 64 GPUs and 50,000 lines of output a second
flood   the same under a real ``run`` of one command that prints 50,000 lines a second
cpu     the TUI's CPU with 192 workers and 64 GPUs, beside htop's on 192 processes
replay  the time from starting ``replay`` on a six-hour recording of 16 workers to its incident on screen
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import gc
import os
import pty
import select
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from tui_stories import T0, story

from gputop_tests.model import events as ev

KEY_TARGET_S, REPLAY_TARGET_S = 0.1, 2.0
PAST_S, FUTURE_S = 30, 60
# Each key, and text that appears only once it has been answered.
KEYS = (("2", "What ran before"), ("3", "innermost first"), ("4", "all workers"), ("f", "paused"), ("f", "following"))
KEYS += (("5", "Details"), ("1", "WORKER"), ("\x1b[B", "pid 4101"), ("\x1b[A", "pid 4100"), ("?", "STATES"))
KEYS += (("?", "WORKER"), ("k", "not judged hung"), ("n", "WORKER"))
FLOOD = """
import time
began = time.monotonic()
for batch in range(3000):
    print(f"\\x1b[32mbatch {batch}\\x1b[0m: loss 0.4312, rate 3e-4\\n" * 1000, end="", flush=True)
    time.sleep(max(began + batch / 50 - time.monotonic(), 0))
"""
STAND_IN_WORKERS = """
import os, sys, threading
threading.stack_size(65536)
for _ in range(191):
    if os.fork() == 0:
        break
for _ in range(int(sys.argv[1]) - 1):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
"""


class PacedFeed:
    """Gives out a story in real time."""

    label, can_act = "benchmark", True

    def __init__(self, lines_per_s: int) -> None:
        self._events = deque(story(192, 64, PAST_S + FUTURE_S))
        self._lines_per_s = lines_per_s
        self._began = self._polled = time.monotonic()
        # Events made ahead of time are not the TUI's garbage to look through.
        gc.freeze()

    def poll(self) -> list[ev.Event]:
        now, due = time.monotonic(), []
        at = T0 + PAST_S + now - self._began
        while self._events and self._events[0].time <= at:
            due.append(self._events.popleft())
        count, self._polled = int((now - self._polled) * self._lines_per_s / 2), now
        text = "".join(f"\x1b[32mstep {n}\x1b[0m at {now:.3f}: loss 0.4312, rate 3e-4\r\n" for n in range(count))
        return due + [ev.Output(time=at, worker=worker, text=text) for worker in (None, "gw0") if text]

    def send(self, command: object) -> None:
        """No engine is listening."""

    def close(self) -> None:
        """Nothing is open."""


class Session:
    def __init__(self, command: list[str]) -> None:
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 60, 200, 0, 0))
        env = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": "200", "LINES": "60"}
        self.process = psutil.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env, start_new_session=True)
        os.close(slave)

    def wait_for(self, text: str) -> None:
        seen = b""
        while text.encode() not in seen:
            if not select.select([self.master], [], [], 30)[0] or len(seen) > 5_000_000:
                raise SystemExit(f"'{text}' never appeared")
            seen += os.read(self.master, 1 << 16)

    def cpu_s(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))


@contextlib.contextmanager
def session(*command: str) -> Iterator[Session]:
    started = Session(list(command))
    try:
        yield started
    finally:
        for process in (*started.process.children(recursive=True), started.process):
            with contextlib.suppress(psutil.Error):
                process.kill()
        started.process.wait()
        os.close(started.master)


def drain(seconds: float, *sessions: Session) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        for master in select.select([each.master for each in sessions], [], [], left)[0]:
            os.read(master, 1 << 16)


def keys(options: argparse.Namespace) -> bool:
    with session(sys.executable, __file__, "--show", "50000") as tui:
        tui.wait_for("pid 4100")
        return time_keys("keys", tui, KEYS)


def flood(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "gputop_tests", "run", "--out", folder, "--", sys.executable, "-c", FLOOD]
        with session(sys.executable, *command) as tui:
            tui.wait_for("batch")
            return time_keys("flood", tui, KEYS[:7])


def time_keys(part: str, tui: Session, presses: tuple[tuple[str, str], ...]) -> bool:
    answers: dict[str, list[float]] = {}
    drain(2, tui)
    for key, text in presses * 6:
        began = time.monotonic()
        os.write(tui.master, key.encode())
        tui.wait_for(text)
        answers.setdefault(f"{key!r} -> {text}", []).append(time.monotonic() - began)
        drain(0.27, tui)
    for name, times in answers.items():
        print(f"  {name:28} median {statistics.median(times) * 1000:4.0f} ms, worst {max(times) * 1000:4.0f} ms")
    every = sorted(each for times in answers.values() for each in times)
    high = every[len(every) * 95 // 100]
    print(f"{part}: median {statistics.median(every) * 1000:.0f} ms, 95th percentile {high * 1000:.0f} ms (target 100)")
    return high <= KEY_TARGET_S


def cpu(options: argparse.Namespace) -> bool:
    if not shutil.which("htop"):
        raise SystemExit("cpu: this needs htop")
    command = [sys.executable, "-S", "-c", STAND_IN_WORKERS, str(options.threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as workers:
        assert workers.stdout
        pids = ",".join(workers.stdout.readline().strip() for _ in range(192))
        with session(sys.executable, __file__, "--show", "0") as tui, session("htop", "--readonly", "-p", pids) as htop:
            tui.wait_for("pid 4100")
            drain(4, tui, htop)
            before = tui.cpu_s(), htop.cpu_s()
            drain(30, tui, htop)
            ours, theirs = (tui.cpu_s() - before[0]) / 30, (htop.cpu_s() - before[1]) / 30
    print(
        f"cpu: {ours:.1%} of a core; htop {theirs:.1%} with {options.threads} threads a process ({ours / theirs:.2f}x)"
    )
    return ours < theirs


def replay(options: argparse.Namespace) -> bool:
    from gputop_tests.model.state import RunState
    from gputop_tests.recording.writer import Recorder

    with tempfile.TemporaryDirectory() as folder:
        recorder, state = Recorder(Path(folder), print), RunState()
        for event in story(16, 8, 6 * 3600, hung=True, every_s=10, test_s=5):
            state.apply(event)
            recorder.handle(event, state)
        recorder.close()
        times, complete = [], []
        for _ in range(3):
            began = time.monotonic()
            with session(sys.executable, "-m", "gputop_tests", "replay", folder) as tui:
                tui.wait_for("likely hang: ")
                times.append(time.monotonic() - began)
                tui.wait_for("■ replay")
                complete.append(time.monotonic() - began)
    print(f"replay: {statistics.median(times):.2f} s to open {state.finished_tests} tests (target 2)")
    print(f"        {statistics.median(complete):.2f} s until all of it is in")
    return statistics.median(times) <= REPLAY_TARGET_S


def main() -> int:
    parts = {"keys": keys, "flood": flood, "cpu": cpu, "replay": replay}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--threads", type=int, default=64, help="in each process that htop watches (default 64)")
    parser.add_argument("--show", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.show is not None:
        from gputop_tests.tui import show

        feed = PacedFeed(options.show)
        show(lambda: [feed])
        return 0
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {unknown.pop()}")
    met = [parts[name](options) for name in options.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
