"""What the text and the page both say. Each phrase is one line, safe to show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from gputop_tests.alerts import wording
from gputop_tests.commands.report.phrases import counted, moment
from gputop_tests.commands.trends.groups import Group
from gputop_tests.commands.trends.sick_runners import SickRunner
from gputop_tests.commands.trends.survey import Survey
from gputop_tests.commands.trends.tally import TestTrend
from gputop_tests.model.results import CRASHED, HUNG, TIMED_OUT, UNFINISHED
from gputop_tests.model.text import duration, location, one_line, plural
from gputop_tests.recording.history.summary import Summary

MAX_CHANGES = 5


def headline(survey: Survey) -> tuple[str, str]:
    """The runs in a few words, and their tone: bad, warn or good."""
    runs = plural(len(survey.runs), "run")
    counts: Counter[str] = Counter()
    for test in survey.troubled:
        counts.update({HUNG: test.hangs, CRASHED: test.crashes, TIMED_OUT: test.timeouts, UNFINISHED: test.unfinished})
    if incidents := counted(counts):
        return f"{incidents} in {runs}", "bad"
    if survey.troubled:
        return f"No hangs or crashes in {runs}; {plural(len(survey.troubled), 'test')} failed", "warn"
    return f"No hangs, crashes or failures in {runs}", "good"


def figures(survey: Survey, tests: Sequence[TestTrend]) -> list[list[str]]:
    """The headings of a table of tests, and then each test's row. ``unfinished`` is left out where it has nothing."""
    names = ["runs", "hangs", "crashes", "timeouts", "unfinished", "failures"]
    if not any(test.unfinished for test in survey.tests):
        names.remove("unfinished")
    rows = [[*(str(getattr(t, name) or "-") for name in names), _lost(t.lost_s), _lost(t.lost_gpu_s)] for t in tests]
    return [[*names, "lost", "GPU lost"], *rows]


def scope(survey: Survey) -> str:
    days = " to ".join(dict.fromkeys(day(run.summary) for run in (survey.runs[0], survey.runs[-1])))
    hosts = {run.summary.host for run in survey.runs} - {""}
    on = "" if not hosts else f" on {plural(len(hosts), 'host') if len(hosts) > 1 else one_line(min(hosts), 80)}"
    return f"{plural(len(survey.tests), 'test')}{on}, {days} UTC"


def caveats(survey: Survey) -> Iterator[str]:
    yield from (one_line(f"{flaw}.") for flaw in survey.flaws)
    if count := sum(run.summary.passes_only for run in survey.runs):
        yield (
            f"The recordings of {plural(count, 'run')} are gone, and the version that made them kept only each "
            "test's last five passes. Their hangs, crashes and failures are not known."
        )


def day(run: Summary) -> str:
    return wording.timestamp(run.started)[:10]


def _lost(seconds: float) -> str:
    return duration(seconds) if seconds else "-"


def place(group: Group) -> str:
    if group.place is None:
        return one_line(f"{group.incidents[0].test.test}, at a place that could not be read", 300)
    return one_line(f"{location(group.place)} in {group.place.function}", 300)


def group_counts(group: Group) -> str:
    counts = counted(Counter(incident.loss.outcome for incident in group.incidents))
    return f"{counts} in {plural(len(group.tests), 'test')}, {duration(group.lost_s)} lost"


def tests_of(group: Group, most: int) -> list[str]:
    return some([f"{one_line(test, 300)} ({count})" for test, count in group.tests.most_common()], most)


def seen(group: Group) -> str:
    first = f"{moment(group.first.started)}, in {one_line(group.first.folder, 200)}"
    return first if group.last is group.first else f"{first}; last {moment(group.last.started)}"


def changed(group: Group) -> list[str]:
    if group.good_run is None:
        return ["unknown, since there is no earlier pass to compare with"]
    return some([str(change) for change in group.changes], MAX_CHANGES) or ["no recorded version or setting"]


def whereabouts(group: Group) -> str:
    gpus = {incident.loss.gpus for incident in group.incidents}
    hosts = [f"{one_line(host, 80) or 'unknown'} ({count})" for host, count in group.hosts.most_common()]
    if len(hosts) == len(gpus) == 1 and len(min(gpus)) == 1:
        return f"{hosts[0]}, GPU {min(gpus)[0]}"
    return ", ".join(some(hosts, 4))


def runner(sick: SickRunner) -> str:
    host = one_line(sick.host, 80)
    return host if sick.gpu is None else f"GPU {sick.gpu} of {host}"


def sickness(sick: SickRunner) -> str:
    others = "runs on other hosts" if sick.gpu is None else "uses of that host's other GPUs"
    return (
        f"{plural(len(sick.tests), 'test')} stuck or crashed there, in {sick.bad_runs} of its {sick.runs} runs, "
        f"against {sick.bad_elsewhere} of {sick.runs_elsewhere} {others}. That points to a sick runner, not a bad test."
    )


def some(lines: Sequence[str], most: int) -> list[str]:
    return list(lines) if len(lines) <= most else [*lines[: most - 1], f"... and {len(lines) - most + 1} more"]
