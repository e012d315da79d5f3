"""How large a six-hour recording of 16 workers is, and how long it takes to read, beside plain json.loads.

Run it with: python benchmarks/recording_size.py

The events are made up, and go through the real recorder: five-second tests, eight GPUs, and output that never stops.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from side_by_side import verdict

from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.stacks import Frame
from gputop_tests.model.state import RunState
from gputop_tests.recording.reader import Recording
from gputop_tests.recording.writer import Recorder

WORKERS, SECONDS, TEST_S = 16, 6 * 3600, 5


def six_hours() -> Iterator[ev.Event]:
    gpus = tuple(
        Gpu(n, "AMD Instinct MI300X", 87, 2**35, 2**37, 512.0, 750.0, 71.0, "amd", "0000:05:00.0") for n in range(8)
    )
    frames = (Frame("forward", "models/flux/layers.py", 212, own=True, source="return self.attend(x, mask)"),) * 8
    yield ev.RunStart(time=0, command=("pytest",), pid=1, host="runner")
    yield from (ev.WorkerStart(time=0, worker=f"gw{n}", pid=n) for n in range(WORKERS))
    for second in range(SECONDS):
        tests = {f"gw{n}": f"tests/models/test_flux.py::test_export[{n}-{second // TEST_S}]" for n in range(WORKERS)}
        for worker, test in tests.items():
            if second % TEST_S == 0:
                yield ev.TestStart(time=second, worker=worker, test=test)
            elif second % TEST_S == TEST_S - 1:
                yield ev.TestEnd(time=second, worker=worker, test=test, outcome="passed", duration_s=4.9876)
        rows = (
            ev.WorkerSample(w, "working", "call", t, 2.5, 0.0, 60.0, 99.5, 2**32, (1,), 2**33) for w, t in tests.items()
        )
        yield ev.Sample(time=second, workers=tuple(rows), gpus=gpus)
        yield ev.Stack(time=second, worker=f"gw{second % WORKERS}", test=None, frames=frames)
        yield ev.Output(time=second, worker=None, text="compiling a kernel\n" * 50)


def measure(folder: Path) -> bool:
    recorder, state = Recorder(folder, print), RunState()
    for event in six_hours():
        state.apply(event)
        recorder.handle(event, state)
    recorder.close()
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    began = time.perf_counter()
    lines = sum(bool(json.loads(line)) for file in folder.iterdir() for line in file.read_bytes().splitlines())
    parsed, state = time.perf_counter(), RunState()
    for event in Recording(folder).read():
        state.apply(event)
    read_s = time.perf_counter() - parsed
    ratio = f"{read_s:.1f} s, {read_s / (parsed - began):.1f} times json.loads on its {lines} lines"
    print(f"Reading all of it: {ratio}")
    return verdict(f"Six hours, {state.finished_tests} tests", f"{megabytes:.0f} MB", megabytes < 50, "50 MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not measure(Path(scratch)))
