"""Messages that are known to explain a stalled or dead job."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gputop_tests.commands.explain.logbook import MAX_TEXT
from gputop_tests.logformats import crashes


@dataclass(frozen=True, eq=False)
class Message:
    name: str
    # Completes "Line 12 shows ...".
    meaning: str
    advice: str
    signs: crashes.Signs


@dataclass(slots=True)
class Cause:
    kind: Message
    line: int
    text: str
    # Like ", repeated 5 times over 53 s".
    detail: str = ""


RETRY_LOOP = Message("retry-loop", "a retry loop", "Repeated output is not progress: check what it waits for.", {})
ABORT = Message("abort", "a crash", "", {**crashes.FATAL_SIGNAL, **crashes.FAILED_CHECK})
JOB_ENDED = Message(
    "job-ended",
    "that the CI service ended the job",
    "",
    {
        # GitHub Actions.
        "The operation was canceled": r"(?:Error: |\[error\])The operation",
        "exceeded the maximum execution time": "",
        "has timed out": r"The action .*has timed out",
        "lost communication with the server": "",
        "received a shutdown signal": "",
        # GitLab.
        "Job failed": r"execution took longer than|Job failed: canceled",
        # Jenkins.
        "Cancelling nested steps due to timeout": "",
        "Timeout has been exceeded": "",
        "Build timed out": "",
        "Aborted by ": r"^Aborted by ",
        "Sending interrupt signal to process": "",
        # Buildkite.
        "Received cancellation signal": "",
        "Exceeded maximum job duration": "",
        # CircleCI.
        "Too long with no output": "",
    },
)
# Causes that lead to others come first.
MESSAGES = (
    Message(
        "descriptors",
        "that file descriptors ran out",
        "Raise the limit with ulimit -n, or open fewer devices at once.",
        crashes.OUT_OF_FILES,
    ),
    Message(
        "gpu-fault",
        "a GPU fault",
        "Read the runner's kernel log, and check its GPUs with gputop-tests doctor.",
        crashes.GPU_FAULT,
    ),
    Message("out-of-memory", "that memory ran out", "Run fewer tests at once.", crashes.OUT_OF_MEMORY),
    Message("disk-full", "that a disk or /dev/shm filled up", "", crashes.DISK_FULL),
    Message(
        "collective-timeout",
        "that a collective operation timed out",
        "One rank did not join it: compare the ranks' last output.",
        crashes.COLLECTIVE_TIMEOUT,
    ),
    ABORT,
    Message(
        "timeout",
        "that a test's timeout fired",
        "",
        {
            "Timeout": r"Timeout \(\d[\d:.]*\)!|\+ Timeout \+|Failed: Timeout|\*\*\*Timeout|Timeout: Reached timeout",
            "Test timed out": r"Test timed out(?:: | at )",
        },
    ),
    RETRY_LOOP,
    JOB_ENDED,
)

_Sign = tuple[crashes.Signs, Message]
# A command being echoed, or a test that passed, only mentions the message.
_MENTION = re.compile(r"^\++ (?!.*\+ Timeout \+)|^\$ |^##\[group\]|::.*PASSED|PASSED.*::")


def signs_in(block: str) -> list[_Sign]:
    """The signs whose cue occurs in a block, and so are worth trying on each of its lines. Usually there are none."""
    return [({cue: pattern}, kind) for kind in MESSAGES for cue, pattern in kind.signs.items() if cue in block]


def causes_in(number: int, text: str, signs: list[_Sign]) -> Iterator[Cause]:
    for sign, kind in signs:
        if (at := crashes.find(text, sign)) is not None and not _MENTION.search(text[:MAX_TEXT]):
            near = text if len(text) <= MAX_TEXT else text[max(at - 60, 0) : at + 120]
            yield Cause(kind, number, near.removeprefix("##[error]"))
