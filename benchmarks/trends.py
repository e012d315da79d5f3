"""How the time and memory of `trends` grow: a quarter of some large recordings beside all of them.

Run it with: python benchmarks/trends.py [RECORDINGS] [TESTS]
The default writes 1.7 GB of made-up recordings to a temporary folder.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.recording import layout

MOST_MB, MOST_GROWTH = 200, 1.25
FIRST_NIGHT, DAY_S = 1_700_000_000.0, 86_400


def name(number: int) -> str:
    return f"tests/models/test_family_{number // 500}.py::test_forward[bf16-{number}]"


def uneventful(count: int) -> bytes:
    """One test in a hundred fails."""
    lines = bytearray()
    for number in range(count):
        fields = {"time": FIRST_NIGHT + number / 7, "worker": f"gw{number % 8}", "test": name(number)}
        end = ev.TestEnd(**fields, outcome="passed", duration_s=number % 997 / 100)
        if number % 100 == 99:
            end.outcome, end.detail = "failed", "E   assert 1 == 2\n" * 20
        lines += codec.encode(ev.TestStart(**fields)) + codec.encode(end)
    return bytes(lines)


def record(folder: Path, night: int, tests: bytes) -> Path:
    """Each night, a different test hangs."""
    at, stuck = FIRST_NIGHT + night * DAY_S, {"worker": "gw0", "test": name(night)}
    start = ev.RunStart(time=at, command=("pytest",), pid=1, host=f"runner-{night % 4}")
    environment = ev.Environment(time=at, facts={"packages": {f"package-{n}": "1.0" for n in range(300)}})
    verdict = {
        "id": 1,
        "pid": 2,
        "phase": "call",
        "kind": "futex",
        "quiet_s": 60.0,
        "summary": "",
        "confidence": "likely",
    }
    ending = [
        ev.TestStart(time=at, **stuck),
        ev.Hang(time=at + 60, **stuck, **verdict),
        ev.Kill(time=at + 61, **stuck, pids=(2,), reason="hang"),
        ev.RunEnd(time=at + 62, exit_code=1),
    ]
    folder.mkdir()
    parts = [*map(codec.encode, (start, environment)), tests, *map(codec.encode, ending)]
    (folder / layout.EVENTS).write_bytes(b"".join(parts))
    return folder


def measure(recordings: list[Path], count: int, scratch: Path) -> tuple[float, float, int]:
    """CPU seconds, peak MB, and lines of progress."""
    command = [sys.executable, "-m", "gputop_tests", "trends", "--json", "--html", scratch / "page.html", *recordings]
    with open(scratch / "out", "w") as out, open(scratch / "err", "w") as err:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err).pid, 0)
    assert status == 0, (scratch / "err").read_text()
    tests = json.loads((scratch / "out").read_text())["tests"]
    assert [test["runs"] for test in tests] == [len(recordings)] * count
    assert sum(test["hangs"] for test in tests) == len(recordings)
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return usage.ru_utime + usage.ru_stime, peak_mb, (scratch / "err").read_text().count("Read ")


def main() -> int:
    nights = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 50_000
    with tempfile.TemporaryDirectory() as temporary:
        scratch, tests = Path(temporary), uneventful(count)
        recordings = [record(scratch / f"night-{night}", night, tests) for night in range(nights)]
        each_s = []
        for some in (recordings[: nights // 4], recordings):
            cpu_s, peak_mb, progress = measure(some, count, scratch)
            each_s.append(cpu_s / len(some))
            print(f"{len(some)} x {count} tests: {cpu_s:.1f} s of CPU, {peak_mb:.0f} MB, {progress} lines of progress")
    growth = each_s[1] / each_s[0]
    print(f"time for each recording, all against a quarter: {growth:.2f} (at most {MOST_GROWTH}); at most {MOST_MB} MB")
    return growth > MOST_GROWTH or peak_mb > MOST_MB or not progress


if __name__ == "__main__":
    sys.exit(main())
