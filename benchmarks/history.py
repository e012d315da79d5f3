"""What the history costs a run of trivial tests, beside the time that pytest alone takes for them.

Run it with: python benchmarks/history.py [TESTS]
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.recording import home, layout
from gputop_tests.recording.history import index

MOST_SHARE_PCT, MOST_GROWTH_MIB = 3.0, 5.0
SUITE = "import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_trivial(n): pass\n"


def name(number: int) -> str:
    return f"tests/models/test_trivial.py::test_trivial[{number}]"


def record(folder: Path, count: int) -> Path:
    folder.mkdir()
    with open(folder / layout.EVENTS, "wb") as file:
        file.write(codec.encode(ev.RunStart(command=("pytest",), pid=1, host="benchmark")))
        for test in map(name, range(count)):
            file.write(codec.encode(ev.TestStart(worker="main", test=test)))
            file.write(codec.encode(ev.TestEnd(worker="main", test=test, outcome="passed", duration_s=0.0004)))
    return folder


def main() -> int:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "test_trivial.py").write_text(SUITE.format(count=count))
        subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        pytest_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        earlier, latest = record(folder / "earlier", count), record(folder / "latest", count)
        # A run gathers its results as it goes.
        results = [(name(number), "passed", 0.0004) for number in range(count)]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        index.add(folder, [earlier])

        began, known = time.process_time(), index.History(folder)
        assert all(known.times(name(number)).usual_s for number in range(count))
        looked_up = time.process_time()
        assert index.add(folder, [latest], lambda *_: iter(results))
        look_up_s, exit_s = looked_up - began, time.process_time() - looked_up
        growth_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        file_mib = (folder / home.HISTORY).stat().st_size / 2**20
    share_pct = 100 * (look_up_s + exit_s) / pytest_s
    print(f"{count} tests, in CPU time: pytest {pytest_s:.1f} s, look-ups {look_up_s:.3f} s, at exit {exit_s:.3f} s")
    print(f"history: {share_pct:.1f}% of pytest's time (at most {MOST_SHARE_PCT:.0f}%), a file of {file_mib:.1f} MiB")
    print(f"peak memory grew by {growth_mib:.1f} MiB (at most {MOST_GROWTH_MIB:.0f})")
    return share_pct > MOST_SHARE_PCT or growth_mib > MOST_GROWTH_MIB


if __name__ == "__main__":
    sys.exit(main())
