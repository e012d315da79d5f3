"""The report as one HTML file that needs no other, no network and no script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from gputop_tests import __version__
from gputop_tests.alerts import wording
from gputop_tests.commands.report import cards, phrases
from gputop_tests.commands.report.digest import Digest
from gputop_tests.commands.report.markup import Html, document, folded, meter, section, table, tag, terms, tile
from gputop_tests.commands.report.timeline import timeline
from gputop_tests.model import events as ev
from gputop_tests.model.results import Attempt, name_of
from gputop_tests.model.text import duration, failure_gist, one_line, plural, size

MAX_ROWS_ABOVE_INCIDENTS, MAX_LOST, MAX_GPU_USERS = 16, 100, 200

_TONES = {"passed": "good", "failed": "bad", "error": "bad", "unfinished": "warn"}


def render(digest: Digest, job: Sequence[str] = ()) -> str:
    headline, tone = phrases.headline(digest)
    chart, rows = timeline(digest), len(digest.timeline.lanes) + len(digest.gpus)
    stories = section("Incidents", cards.incident_cards(digest)), section("Dumps", cards.dump_cards(digest))
    body = tag(
        "main",
        tag(
            f"header.{tone}",
            tag("p.brand", tag("b", "gputop-tests"), phrases.whereabouts(digest)),
            tag("h1", headline),
            tag("p.command", command) if (command := phrases.command(digest)) else None,
        ),
        (tag("p.flaw.warn", flaw) for flaw in digest.flaws),
        section("The whole job", [tag("p", line) for line in job]),
        tag("div.tiles", _tiles(digest)),
        # A tall timeline would push the incidents out of sight.
        (chart, stories) if rows <= MAX_ROWS_ABOVE_INCIDENTS else (stories, chart),
        section("Slow tests", _slow(digest)),
        section("Warnings", _warnings(digest)),
        _failures(digest),
        section("Time lost", _tests(digest.lost[:MAX_LOST])),
        section("Never finished", _tests(digest.unfinished)),
        section("Slowest tests", _tests(digest.slowest), note="CPU and GPU are means over the test's samples."),
        _gpu_use(digest),
        section("GPUs", _gpus(digest), note=phrases.gpu_idle(digest)),
        section("Environment", _environment(digest)),
        tag("footer", f"Made by gputop-tests {__version__}. Times count from the start of the run."),
    )
    return document(headline, body)


def _tiles(digest: Digest) -> Iterator[Html]:
    state = digest.state
    done = state.finished_tests
    outcomes = state.outcomes.most_common(6)
    bar = tag("div.bar", (tag(f"i.{_TONES.get(name, 'plain')}", style=f"flex:{count}") for name, count in outcomes))
    total = tag("small", f" of {state.total_tests:,}") if state.total_tests and state.total_tests > done else None
    counts = ", ".join(f"{count:,} {one_line(name, 20)}" for name, count in outcomes)
    yield tile("Tests", (f"{done:,}", total), counts or "none was seen to finish", bar if done else None)

    ending = "no end recorded" if state.end is None else "exit code unknown"
    if state.end and state.end.exit_code is not None:
        ending = f"exit code {state.end.exit_code}"
    if state.cancel:
        ending = f"cancelled by {wording.signal_name(state.cancel.signal)}"
    yield tile("Duration", duration(digest.length_s), ending)

    lost_s, fates = sum(each.lost_s for each in digest.lost), Counter(each.fate for each in digest.lost)
    yield tile("Time lost", duration(lost_s) if lost_s else "none", phrases.counted(fates))

    if digest.gpu_measured_s:
        idle = digest.gpu_idle_s / digest.gpu_measured_s
        bar = tag("div.bar", tag("i.load", style=f"flex:{1 - idle:.3f}"), tag("i.plain", style=f"flex:{idle:.3f}"))
        over = f"{idle:.0%} of {duration(digest.gpu_measured_s)} on {plural(len(digest.gpus), 'GPU')}"
        yield tile("GPU time left idle", duration(digest.gpu_idle_s), over, bar)
    else:
        yield tile("GPU time left idle", "unknown", "load could not be read" if digest.gpus else "no GPU was seen")


def _slow(digest: Digest) -> Html:
    slow = digest.state.slow
    rows = ((digest.when(each), one_line(each.test or "", 300), one_line(each.summary, 2000)) for each in slow)
    return table(["At.number", "Test.wide.mono", "Where its time went.wide"], rows)


def _warnings(digest: Digest) -> Html:
    kernel = (ev.Notice(time=m.time, kind=f"kernel: {m.kind}", summary=m.summary) for m in digest.state.kernel)
    notices = sorted([*digest.state.notices, *kernel], key=lambda each: each.time)
    rows = ((digest.when(each), one_line(each.kind, 40), one_line(each.summary, 2000)) for each in notices)
    return table(["At.number", "Kind.word", "Message.wide"], rows)


def _failures(digest: Digest) -> Html:
    rows = [
        folded(
            (tag("code", one_line(each.test, 300)), tag("span.meta", failure_gist(each.detail))),
            tag("pre", each.detail or "No report was recorded."),
        )
        for each in digest.failures
    ]
    total = digest.state.failed_tests
    note = f"The first {len(rows)} of {total:,}." if total > len(rows) else None
    return section("Failed tests", tag("div.panel.list", rows) if rows else None, note=note)


def _tests(attempts: list[Attempt]) -> Html:
    longest_s = max(map(_took_s, attempts), default=0) or 1
    rows = (
        (
            one_line(name_of(each.test, each.phase), 300),
            one_line(each.worker, 40),
            tag(f"span.outcome.{_tone(each)}", one_line(each.result, 20)),
            phrases.precise(_took_s(each)),
            meter(_took_s(each) / longest_s, _tone(each)),
            "-" if each.usual_s is None else phrases.precise(each.usual_s),
            phrases.percent(each.use.cpu_pct.value if each.use else None),
            phrases.percent(each.use.busy_pct.value if each.use else None),
        )
        for each in attempts
    )
    numbers = ["Time.number", ".gauge", "Usually.number", "CPU.number", "GPU.number"]
    return table(["Test.wide.mono", "Worker.word", "Outcome.word", *numbers], rows)


def _took_s(attempt: Attempt) -> float:
    return max(attempt.duration_s, attempt.lost_s)


def _tone(attempt: Attempt) -> str:
    return _TONES.get(attempt.result, "bad" if attempt.fate else "plain")


def _gpu_use(digest: Digest) -> Html:
    tests = digest.gpu_use
    rows = ((one_line(test, 300), *phrases.use_figures(use)) for test, use in tests[:MAX_GPU_USERS])
    cut = f"The largest {MAX_GPU_USERS} of {len(tests):,}; --json lists them all." if tests[MAX_GPU_USERS:] else ""
    return section(
        "GPU use by test",
        table(["Test.wide.mono", "Peak VRAM.number", "Mean load.number", "Held.number"], rows),
        (tag("p.note", note) for note in (cut, phrases.unsampled(digest)) if note),
    )


def _gpus(digest: Digest) -> Html:
    rows = (
        (
            str(record.gpu.index),
            (
                one_line(record.gpu.name, 80),
                record.gpu.fault and tag("span.outcome.bad", one_line(record.gpu.fault, 80)),
                tag("span.meta", " the load is the whole card's") if record.gpu.shared_load else None,
            ),
            phrases.percent(load := record.busy_pct.value),
            None if load is None else meter(load / 100, "load"),
            "-" if load is None else duration(record.idle_s),
            "-" if record.peak_vram is None else size(record.peak_vram),
        )
        for record in digest.gpus
    )
    return table(["GPU.number", "Name.wide", "Mean load.number", ".gauge", "Idle.number", "Peak VRAM.number"], rows)


def _environment(digest: Digest) -> Html | None:
    groups = [
        folded(
            (one_line(name, 80), tag("span.meta", plural(len(facts), "fact"))),
            terms("dl.facts", ((one_line(key, 200), one_line(value)) for key, value in sorted(facts.items()))),
        )
        for name, facts in digest.state.environment.items()
    ]
    return tag("div.panel.list", groups) if groups else None
