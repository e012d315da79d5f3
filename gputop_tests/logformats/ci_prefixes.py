"""Take off what a CI service adds to each line, and keep the time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from datetime import date
from functools import lru_cache

from gputop_tests.model.text import plain

_DAY_S = 86400
_BUILDKITE_STAMP = re.compile(r"\x1b?_bk;t=(\d{1,13})\x07?")
_HIDDEN = re.compile(
    # Jenkins' console notes and GitLab's section marks.
    r"\x1b\[8mha:[^\x1b]*\x1b\[0m|section_(?:start|end):\d+:[\w.-]+(?:\[[\w=,]*\])?\r?|\ufeff"
)
# Colours that lost their escape character in a copy.
_BROKEN_COLOUR = re.compile(r"(?:\^\[|[\u241b\ufffd]|\\e|\\x1[bB]|\\033)?\[\d[\d;]{0,20}[mK](?!\])")
# "gh run view --log" puts the job and the step first.
_JOB = re.compile(r"([^\t]{1,200})\t[^\t]{0,200}\t(?=\d{4}-)")
_PREFIX = re.compile(
    # Bazel puts its time in round brackets. The `ts` command, as used on CircleCI, gives a month and no year.
    r"[\[(]?(?:(?P<day>\d{4}-\d\d-\d\d)[T ]|(?P<month>[A-Z][a-z]{2} [ \d]\d ))?"
    r"(?P<clock>\d\d:\d\d:\d\d)(?P<fraction>[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?[\])]?"
    # GitLab names the stream, and marks with + the rest of a line that it had begun.
    r"(?: [0-9a-f]{2}[OE](?:(?P<continued>\+)| |$)|(?(day) |(?(month) |  ?))|$)"
)
# A Jenkins branch, a Docker Compose service or a Docker build step.
_LABEL = re.compile(r"\[(?!gw\d)[A-Za-z][\w.=/-]{0,60}\] |[\w.-]{1,60}[-_]\d+ +\| |#\d+ \d+\.\d+ ")

# The line's number, its time in seconds if it has one, and its text.
Line = tuple[int, float | None, str]
# A time that, unlike None, breaks the sequence even on a blank line: no gap before or after it counts as silence.
NO_TIME = math.nan


def without_prefixes(blocks: Iterable[list[str]]) -> Iterator[list[Line]]:
    number, last_job, clock = 0, None, _Clock()
    lines: list[Line] = []
    for block in blocks:
        for text in block:
            number += 1
            at_s = None
            if "_bk;t=" in text and (stamp := _BUILDKITE_STAMP.search(text)):
                at_s, text = int(stamp[1]) / 1000, _BUILDKITE_STAMP.sub("", text)
            redrawn: list[str] = []
            if not text.isprintable():
                text, *redrawn = _visible(text)
                if job := _JOB.match(text):
                    text = text[job.end() :]
                    if last_job not in (None, job[1]):
                        # The time between two jobs is no silence.
                        lines.append((number, NO_TIME, ""))
                    last_job = job[1]
            if "[0m" in text or "[0K" in text:
                text = _BROKEN_COLOUR.sub("", text)
            continued = None
            if prefix := _PREFIX.match(text):
                day, _, time, fraction, continued = prefix.groups()
                text = text[prefix.end() :]
                if at_s is None:
                    at_s = clock.seconds(day, time, fraction)
            if continued and lines and len(lines[-1][2]) < 4096:
                first_number, began_s, start = lines.pop()
                lines.append((first_number, began_s, start + text))
            else:
                if (text[:1] in "[#" or " | " in text) and (label := _LABEL.match(text)):
                    text = text[label.end() :]
                if text[:1] == "(" and (bazels := _PREFIX.match(text)):
                    text = text[bazels.end() :]
                lines.append((number, at_s, text))
            if redrawn:
                lines.extend((number, at_s, part) for part in redrawn)
        # The last line is kept back, in case the next one continues it.
        yield lines[:-1]
        del lines[:-1]
    yield lines


class _Clock:
    def __init__(self) -> None:
        self._clock_s = 0.0
        self._midnights = 0

    def seconds(self, day: str | None, clock: str, fraction: str | None) -> float | None:
        seconds = _clock_s(clock) + (float("." + fraction[1:]) if fraction else 0.0)
        if day is not None:
            start_s = _day_s(day)
            return None if start_s is None else start_s + seconds
        if seconds < self._clock_s - _DAY_S / 2:
            self._midnights += 1
        self._clock_s = seconds
        return self._midnights * _DAY_S + seconds


def _visible(text: str) -> list[str]:
    """Each state of a line that was redrawn, without escape sequences."""
    text = text.rstrip("\r")
    if text.isprintable():
        return [text]
    if "ha:" in text or "section_" in text or not text.isascii():
        text = _HIDDEN.sub("", text).replace("\xa0", " ")
    return [plain(part) for part in text.split("\r")]


@lru_cache(maxsize=4)
def _clock_s(clock: str) -> int:
    return int(clock[:2]) * 3600 + int(clock[3:5]) * 60 + int(clock[6:])


@lru_cache(maxsize=4)
def _day_s(day: str) -> int | None:
    try:
        return (date.fromisoformat(day) - date(1970, 1, 1)).days * _DAY_S
    except ValueError:
        return None
