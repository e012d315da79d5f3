"""Runs a project's own tests with and without the monitor, at the same time, and compares every outcome.

Run it with: python benchmarks/real_suite.py PYTEST_ARGUMENTS...
Give absolute paths or --pyargs, as in: python benchmarks/real_suite.py --pyargs numpy.random
"""

from __future__ import annotations

import sys
import xml.etree.ElementTree as ET
from collections import Counter
from pathlib import Path

from side_by_side import MONITOR, PYTEST, scratch_project, verdict

KILLING = ["--on-hang=kill", "--on-suspect=kill", "--hang-after=10"]


def outcomes(file: Path) -> dict[str, str]:
    marks = ("failure", "error", "skipped")
    return {
        f"{case.get('classname')}::{case.get('name')}": next((each.tag for each in case if each.tag in marks), "passed")
        for case in ET.parse(file).iter("testcase")
    }


def compare(arguments: list[str]) -> bool:
    pytest = [*PYTEST, "-p", "xdist", "--junitxml=junit.xml", *arguments]
    with scratch_project() as bare, scratch_project() as watched:
        runs = [bare.start(pytest), watched.start([*MONITOR, *KILLING, "--", *pytest])]
        codes = [run.wait() for run in runs]
        before, after = outcomes(bare.folder / "junit.xml"), outcomes(watched.folder / "junit.xml")
        if not before:
            sys.exit(f"pytest ran no test:\n{bare.read('log.out')}{bare.read('log.err')}")
        differing = sorted(test for test in before.keys() | after.keys() if before.get(test) != after.get(test))
        for test in differing[:20]:
            print(f"{test}: {before.get(test)} alone, {after.get(test)} under the monitor")
        for event in watched.events("hang", "suspect", "crash"):
            print(f"{event['type']}: {event['summary']}")
        hangs, suspects = (len(watched.events(kind)) for kind in ("hang", "suspect"))
    measured = f"{dict(Counter(after.values()))}, exit codes {codes}, {len(differing)} differ, "
    measured += f"{hangs} hangs, {suspects} suspects"
    return verdict(" ".join(arguments), measured, not differing and not hangs and codes[0] == codes[1], "the same")


if __name__ == "__main__":
    sys.exit(not compare(sys.argv[1:]))
