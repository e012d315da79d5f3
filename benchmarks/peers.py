"""Scores gputop-tests, pytest-timeout and faulthandler on the project's own hangs and their healthy look-alikes.

Run it with: python benchmarks/peers.py [WORDS...]
WORDS choose the set-ups whose names contain them. Each set-up takes two to six minutes.

Every case is a pytest run of its own: the case, then a test that passes. A stuck case holds when the run ends by
itself, the JUnit file shows the case failed and the next test passed, and no process is left. A healthy case must pass.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from side_by_side import MONITOR, PYTEST, TESTS, Project, scratch_project, verdict

SUITES = TESTS / "verdicts/suites"
# The healthy cases last six seconds, so every tool's limit is shorter than they are, and the patience is longer.
LIMIT_S, PATIENCE_S, GIVE_UP_S, AT_ONCE = 3, 12, 40, 4
# The programs in outside.py that each suite talks to. The proxy needs the busy server to be there first.
OUTSIDERS = {
    "stuck": "idle_record_lock inherited_lock deaf_unix_server stuck_http_server",
    "unclear": "",
    "healthy": "lock_holder_with_busy_child lock_file_owner sleepy_server second_sleepy_server busy_server proxy "
    "trickle drip",
}
XDIST = ["-p", "xdist", "-n1"]
TIMEOUT = ["-p", "timeout", f"--timeout={LIMIT_S}"]
KILLING = [f"--hang-after={LIMIT_S}", f"--patience={PATIENCE_S}", "--on-hang=kill", "--on-suspect=kill"]


class Setup(NamedTuple):
    is_monitored: bool
    options: list[str]


SETUPS = {
    "gputop-tests, with xdist": Setup(True, XDIST),
    "gputop-tests, without xdist": Setup(True, []),
    "faulthandler with exit, with xdist": Setup(
        False, [*XDIST, f"-ofaulthandler_timeout={LIMIT_S}", "-ofaulthandler_exit_on_timeout=true"]
    ),
    "pytest-timeout's thread method, with xdist": Setup(False, [*XDIST, *TIMEOUT, "--timeout-method=thread"]),
    "pytest-timeout's signal method, without xdist": Setup(False, [*TIMEOUT, "--timeout-method=signal"]),
}


def shortfall(setup: Setup, wanted: str, case: str, run: Project) -> str | None:
    """What went wrong with one case, if anything did."""
    monitor = [*MONITOR, f"--out=out-{case}", *KILLING, "--"] if setup.is_monitored else []
    tests = [f"test_it.py::{case}", "test_next.py"]
    with contextlib.closing(run):
        process = run.start([*monitor, *PYTEST, *setup.options, f"--junitxml={case}.xml", *tests], log=case)
        try:
            process.wait(GIVE_UP_S)
            results = dict(run.junit(f"{case}.xml"))
        except subprocess.TimeoutExpired:
            return "the run never ended"
        except (OSError, ET.ParseError):
            return "no JUnit file"
        outcome = {"failure": "failed", "error": "failed"}.get(results.get(case, ""), results.get(case, "missing"))
        if outcome != wanted or results.get("test_next") != "passed":
            return f"{outcome}, and the next test {results.get('test_next', 'missing')}"
        # A process that has just been signalled gets a moment to go.
        time.sleep(1)
        return "processes left behind" if wanted == "failed" and run.survivors() else None


def score(setup: Setup, suite: str) -> dict[str, str | None]:
    cases = re.findall(r"^def (test_\w+)", (SUITES / f"{suite}.py").read_text(), re.MULTILINE)
    with scratch_project() as project, ThreadPoolExecutor(AT_ONCE) as pool:
        shutil.copy(SUITES / f"{suite}.py", project.folder / "test_it.py")
        shutil.copy(SUITES / "outside.py", project.folder)
        project.write("test_next.py", "def test_next(): pass\n")
        for outsider in OUTSIDERS[suite].split():
            project.start([sys.executable, "outside.py", outsider], log=outsider)
            while not (project.folder / f"{outsider}.ready").exists():
                time.sleep(0.05)
        # They share the folder, and each keeps track of its own processes.
        runs = [Project(project.folder) for _ in cases]
        for run in runs:
            run.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        judge = partial(shortfall, setup, "passed" if suite == "healthy" else "failed")
        return dict(zip(cases, pool.map(judge, cases, runs), strict=True))


def compare(name: str, setup: Setup) -> bool:
    scores = {suite: score(setup, suite) for suite in OUTSIDERS}
    misses = {case: why for each in scores.values() for case, why in each.items() if why}
    held = ", ".join(f"{suite} {len(each.keys() - misses.keys())} of {len(each)}" for suite, each in scores.items())
    for case, why in misses.items():
        if setup.is_monitored or case not in scores["healthy"]:
            print(f"  {case}: {why}")
    if setup.is_monitored:
        return verdict(name, held, not misses, "all")
    print(f"{name}: {held}", flush=True)
    return True


if __name__ == "__main__":
    chosen = {name: setup for name, setup in SETUPS.items() if all(word in name for word in sys.argv[1:])}
    if not chosen:
        sys.exit(f"No set-up has those words. They are: {'; '.join(SETUPS)}")
    sys.exit(False in [compare(name, setup) for name, setup in chosen.items()])
