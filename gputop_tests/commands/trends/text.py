"""The trends as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from gputop_tests.commands.report.phrases import precise, rest
from gputop_tests.commands.report.text import lay_out
from gputop_tests.commands.trends import phrases
from gputop_tests.commands.trends.survey import Survey
from gputop_tests.model.text import duration, one_line

MAX_TESTS, MAX_GROUPS, MAX_LISTED, MAX_TESTS_OF_A_GROUP = 30, 10, 10, 5


def render(survey: Survey) -> str:
    cost = f": {duration(survey.lost_s)} lost" if survey.lost_s else ""
    cost += f", and {duration(survey.lost_gpu_s)} of GPU time" if survey.lost_gpu_s else ""
    slower = [
        f"{precise(before_s):>11} -> {precise(now_s):<11}  {one_line(test.test, 300)}"
        for test, before_s, now_s in survey.slower
    ]
    idle = [
        f"{duration(held.idle_s):>11} idle of {duration(held.held_s):<11}  {one_line(test.test, 300)}"
        for test, held in survey.idle
    ]
    sections = {
        "Tests, worst first": _tests(survey),
        "Sick runners": (f"{phrases.runner(sick)}: {phrases.sickness(sick)}" for sick in survey.sick_runners),
        "Where they stick": _groups(survey),
        "Getting slower": phrases.some(slower, MAX_LISTED),
        "Holding an idle GPU": phrases.some(idle, MAX_LISTED),
    }
    return lay_out([[f"{phrases.headline(survey)[0]}{cost}", phrases.scope(survey)]], sections)


def _tests(survey: Survey) -> Iterator[str]:
    troubled = survey.troubled
    names = ["test", *(one_line(test.test, 300) for test in troubled[:MAX_TESTS])]
    rows = [[*row, name] for row, name in zip(phrases.figures(survey, troubled[:MAX_TESTS]), names, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    for row in rows if troubled else ():
        yield "  ".join([*map(str.rjust, row, widths), row[-1]])
    yield from rest(len(troubled), MAX_TESTS, in_json=True)


def _groups(survey: Survey) -> Iterator[str]:
    for group in survey.groups[:MAX_GROUPS]:
        yield f"{phrases.place(group)}: {phrases.group_counts(group)}"
        fields = {
            "Tests:": phrases.tests_of(group, MAX_TESTS_OF_A_GROUP),
            "First seen:": [phrases.seen(group)],
            "Changed then:": phrases.changed(group),
            "On:": [phrases.whereabouts(group)],
        }
        for name, lines in fields.items():
            yield from (f"    {'' if position else name:14}{line}" for position, line in enumerate(lines))
    yield from rest(len(survey.groups), MAX_GROUPS, in_json=True)
