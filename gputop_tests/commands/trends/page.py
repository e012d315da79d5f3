"""The trends as one HTML page, in the style of the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import groupby

from gputop_tests import __version__
from gputop_tests.commands.report.markup import (
    Html,
    card_head,
    document,
    folded,
    listed,
    meter,
    section,
    table,
    tag,
    terms,
    tile,
)
from gputop_tests.commands.report.phrases import moment, precise
from gputop_tests.commands.trends import phrases
from gputop_tests.commands.trends.groups import Group
from gputop_tests.commands.trends.survey import Survey
from gputop_tests.commands.trends.tally import Run, TestTrend
from gputop_tests.model.results import CRASHED, HUNG, SKIPPED, TIMED_OUT, UNFINISHED, badness
from gputop_tests.model.text import duration, one_line, plural

MAX_GROUPS, MAX_UNFOLDED, MAX_LISTED, MAX_CAVEATS = 40, 3, 20, 10
MAX_ROWS, MAX_COLUMNS, MAX_DATES = 100, 100, 6
_STYLES = {HUNG: "hung", CRASHED: "crashed", TIMED_OUT: "timeout", "failed": "failed", "error": "failed"}
_STYLES |= {SKIPPED: "other", UNFINISHED: "other", "unknown": "other", "": "absent"}
_KEYS = {"hung": "hung", "crashed": "crashed", "timeout": "timed out", "failed": "failed", "passed": "passed"}
_KEYS |= {"other": "skipped or no result", "absent": "not in the run"}


def render(survey: Survey) -> str:
    headline, tone = phrases.headline(survey)
    sick = (tag("p.flaw.bad", tag("b", phrases.runner(each)), phrases.sickness(each)) for each in survey.sick_runners)
    cards = (_card(group, position < MAX_UNFOLDED) for position, group in enumerate(survey.groups[:MAX_GROUPS]))
    body = tag(
        "main",
        tag(f"header.{tone}", tag("p.brand", tag("b", "gputop-tests"), phrases.scope(survey)), tag("h1", headline)),
        (tag("p.flaw.warn", caveat) for caveat in phrases.some(list(phrases.caveats(survey)), MAX_CAVEATS)),
        tag("div.tiles", _tiles(survey)),
        grid(survey),
        section("Sick runners", sick),
        section("Where they stick", cards, note=_first_of(MAX_GROUPS, len(survey.groups))),
        section("Getting slower", _slower(survey), note=_first_of(MAX_LISTED, len(survey.slower))),
        section("Holding an idle GPU", _idle(survey), note=_first_of(MAX_LISTED, len(survey.idle))),
        tag("footer", f"Made by gputop-tests {__version__}. Dates and times are in UTC."),
    )
    return document(headline, body, resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))


def _first_of(shown: int, total: int) -> str | None:
    return f"The worst {shown} of {total:,}." if total > shown else None


def _tiles(survey: Survey) -> Iterator[Html]:
    runs, bad = len(survey.runs), sum(bool(run.summary.losses) for run in survey.runs)
    shares = (("bad", bad), ("plain", runs - bad))
    bar = tag("div.bar", (tag(f"i.{tone}", style=f"flex:{count}") for tone, count in shares if count))
    yield tile("Runs with an incident", (f"{bad:,}", tag("small", f" of {runs:,}")), "a test gave no result", bar)
    stuck = sum(bool(test.incidents or test.unfinished) for test in survey.troubled)
    places = f"in {plural(len(survey.groups), 'place')}; {len(survey.troubled) - stuck:,} more only failed"
    yield tile("Tests with an incident", (f"{stuck:,}", tag("small", f" of {len(survey.tests):,}")), places)
    yield tile("Time lost", duration(survey.lost_s) if survey.lost_s else "none", "in tests that gave no result")
    if survey.lost_gpu_s:
        yield tile("GPU time lost", duration(survey.lost_gpu_s), "on the GPUs that those tests held")
    else:
        yield tile("GPU time lost", "none seen", "no such test was seen to hold a GPU")


def _card(group: Group, unfolded: bool) -> Html:
    latest = group.incidents[-1].loss
    badge = "CRASH" if latest.outcome == CRASHED else "STUCK"
    head = card_head(badge, phrases.place(group), phrases.group_counts(group))
    when = [("First seen", phrases.seen(group)), ("Changed then", listed("ol.tests", phrases.changed(group)))]
    who = [("Tests", listed("ol.tests", phrases.tests_of(group, MAX_LISTED))), ("On", phrases.whereabouts(group))]
    said = latest.summary and tag("p.lede", one_line(latest.summary, 2000))
    body = tag("div.card-body", said, tag("div.columns", terms("dl", when), terms("dl", who)))
    return tag("article.card.bad", folded(head, body, unfolded=unfolded))


def _slower(survey: Survey) -> Html:
    shown = survey.slower[:MAX_LISTED]
    longest_s = max((now_s for _, _, now_s in shown), default=1.0)
    rows = (
        (one_line(test.test, 300), precise(before_s), precise(now_s), meter(now_s / longest_s, "warn"))
        for test, before_s, now_s in shown
    )
    return table(["Test.wide.mono", "At first.number", "Now.number", ".gauge"], rows)


def _idle(survey: Survey) -> Html:
    shown = survey.idle[:MAX_LISTED]
    longest_s = max((held.idle_s for _, held in shown), default=1.0)
    rows = (
        (one_line(test.test, 300), duration(held.held_s), duration(held.idle_s), meter(held.idle_s / longest_s, "load"))
        for test, held in shown
    )
    return table(["Test.wide.mono", "GPU time held.number", "Left idle.number", ".gauge"], rows)


def grid(survey: Survey) -> Html:
    tests, columns = survey.troubled, [[run] for run in survey.runs]
    if not tests:
        return Html("")
    notes = []
    if len(columns) > MAX_COLUMNS:
        columns = [list(runs) for _, runs in groupby(survey.runs, key=lambda run: phrases.day(run.summary))]
        notes.append("Each column is a day, at its worst.")
    if len(columns) > MAX_COLUMNS:
        columns = columns[-MAX_COLUMNS:]
        notes.append(f"The last {MAX_COLUMNS} days are drawn.")
    if len(tests) > MAX_ROWS:
        notes.append(f"These are the worst {MAX_ROWS} of {len(tests):,} tests; --json lists them all.")
    headings, *figures = phrases.figures(survey, tests[:MAX_ROWS])
    numbers = [each[0].upper() + each[1:] for each in headings]
    head = tag("tr", tag("th", "Test"), tag("th.nights", _dates(columns)), (tag("th.number", n) for n in numbers))
    titles = list(map(_title, columns))
    rows = (_row(test, row, columns, titles) for test, row in zip(tests, figures, strict=False))
    return section(
        "Tests by night",
        tag("div.panel.scroll", tag("table.grid", tag("thead", head), tag("tbody", rows), style=f"--n:{len(columns)}")),
        tag("p.note.under", " ".join(notes)) if notes else None,
        note=[tag("span.key", tag(f"i.cell.{style}"), name) for style, name in _KEYS.items()],
    )


def _dates(columns: Sequence[Sequence[Run]]) -> Html:
    # A date takes the room of a few columns.
    step = max(-(-len(columns) // MAX_DATES), 3)
    starts = range(0, max(len(columns) - step // 2, 1), step)
    dates = ((start, phrases.day(columns[start][0].summary)[5:]) for start in starts)
    return tag("div.cells", (tag("span", date, style=f"grid-column:{start + 1}") for start, date in dates))


def _title(runs: Sequence[Run]) -> str:
    first = runs[0].summary
    if len(runs) > 1:
        return f"{phrases.day(first)}, {plural(len(runs), 'run')}"
    return " on ".join(filter(None, [moment(first.started), one_line(first.host, 40)]))


def _row(test: TestTrend, figures: Sequence[str], columns: Sequence[Sequence[Run]], titles: Sequence[str]) -> Html:
    file, separator, name = one_line(test.test, 300).rpartition("::")
    return tag(
        "tr",
        tag("td.mono.test", tag("span.meta", file + separator), tag("b", name)),
        tag("td.nights", tag("div.cells", _cells(test, columns, titles))),
        (tag("td.number.nil" if figure == "-" else "td.number", figure) for figure in figures),
    )


def _cells(test: TestTrend, columns: Sequence[Sequence[Run]], titles: Sequence[str]) -> Iterator[Html]:
    for runs, title in zip(columns, titles, strict=True):
        worst = max(filter(None, (run.outcome(test) for run in runs)), key=badness, default="")
        yield tag(f"i.cell.{_STYLES.get(worst, 'passed')}", title=f"{title}: {worst or 'nothing recorded'}")
