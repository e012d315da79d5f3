"""Reports for tests that no process lived to report, and the recognition of tests in a new collection."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Tuple

import pytest

# A test's id, and what stands for the positions of its parameters in their lists.
Named = Tuple[str, Hashable]

_PLAIN_FIELDS = {*vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")), "wasxfail", "gputop_ended"}
_NOT_COLLECTED = "gputop-tests: the process that was to run this test had to be replaced, and no new one collected it"


def recognise(wanted: Sequence[Named], collected: Sequence[Named]) -> list[int | None]:
    """Find each wanted test's index among the collected ones.

    Ids can differ between collections, because parameters can be made anew each time. So what is left after matching
    ids is matched by function and parameters' positions, and then by function alone.
    """
    found: list[int | None] = [None] * len(wanted)
    for key in (lambda test, _: test, lambda test, place: (_function(test), place), lambda test, _: _function(test)):
        free, taken = defaultdict(list), set(found)
        for index in reversed(range(len(collected))):
            if index not in taken:
                free[key(*collected[index])].append(index)
        for at, named in enumerate(wanted):
            if found[at] is None and (candidates := free.get(key(*named))):
                found[at] = candidates.pop()
    return found


def location_of(test: str) -> tuple[str, int | None, str]:
    file, _, name = test.partition("::")
    return file, None, name.replace("::", ".") or file


def made_up(test: str, when: Any, example: Any, item: Any = None, **fields: Any) -> Any:
    """A passed report, unless ``fields`` say otherwise.

    Hooks may expect the fields that they add to every real report, so it gets those that ``example`` has.
    """
    keywords: Any = dict.fromkeys(item.keywords if item else (), 1)
    report: Any = pytest.TestReport(test, item.location if item else location_of(test), keywords, "passed", None, when)
    blanks: dict[type, object] = {str: "unknown", list: []}
    for name, value in vars(example).items() if example else ():
        if name not in _PLAIN_FIELDS:
            vars(report)[name] = value if example.nodeid == test else blanks.get(type(value), value)
    vars(report).update(fields)
    report.stop = time.time()
    report.start = report.stop - report.duration
    return report


def failure(test: str, note: dict[str, Any], example: Any, item: Any = None, **fields: Any) -> list[Any]:
    """The three phases of a test that was killed or crashed, from the monitor's note."""
    fields["user_properties"] = [tuple(each) for each in note.get("properties", ())]
    failed = {"outcome": "failed", "longrepr": note["report"], "duration": note["seconds"]}
    phases: dict[str, Any] = {"setup": {}, "call": failed, "teardown": {}}
    return [made_up(test, when, example, item, **fields, **more) for when, more in phases.items()]


def not_collected(test: str, example: Any, **fields: Any) -> list[Any]:
    skipped = {"outcome": "skipped", "longrepr": (location_of(test)[0], 0, f"Skipped: {_NOT_COLLECTED}")}
    return [made_up(test, "setup", example, **fields, **skipped), made_up(test, "teardown", example, **fields)]


def announce(hook: Any, reports: list[Any], has_begun: bool = False) -> None:
    """Pass one test's reports to the plugins. One that trips over a report not of its making must not end the run."""
    about = {"nodeid": reports[0].nodeid, "location": reports[0].location}
    calls = [(hook.pytest_runtest_logreport, {"report": report}) for report in reports]
    calls = [(hook.pytest_runtest_logstart, about), *calls, (hook.pytest_runtest_logfinish, about)]
    for call, arguments in calls[has_begun:]:
        try:
            call(**arguments)
        except pytest.exit.Exception:
            raise
        except Exception:
            pass


def is_counted(plugins: pytest.PytestPluginManager, failure: Any) -> bool:
    """Whether the same worker has reported that test as anything but a pass."""
    stats = getattr(plugins.getplugin("terminalreporter"), "stats", {})
    reports = (each for category in ("failed", "error", "skipped", "xfailed") for each in stats.get(category, ()))
    return any(each.nodeid == failure.nodeid and getattr(each, "node", None) is failure.node for each in reports)


def _function(test: str) -> str:
    return test.partition("[")[0]
