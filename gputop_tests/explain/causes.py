"""Messages that are known to explain a stalled or dead job."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gputop_tests.explain.ledger import MAX_TEXT


@dataclass(frozen=True)
class Kind:
    name: str
    # Completes "Line 12 shows ...".
    meaning: str
    advice: str
    # Each is a piece of text, which is cheap to look for, and a pattern that the line must then match, if any.
    signs: dict[str, str]


@dataclass(slots=True)
class Cause:
    kind: Kind
    line: int
    text: str
    count: int = 1
    # Like ", repeated 5 times over 53 s".
    detail: str = ""


RETRY_LOOP = Kind("retry-loop", "a retry loop", "Repeated output is not progress: check what it waits for.", {})
ABORT = Kind(
    "abort",
    "a crash",
    "",
    {
        "Fatal Python error: ": "",
        "(core dumped)": "",
        "Aborted": r"(?:^|\d +|\.)Aborted(?:$|  )",
        "Abort trap: 6": "",
        "Segmentation fault": "",
        "Bus error": "",
        "corrupted ": r"corrupted (?:double-linked list|size vs|top size|unsorted)",
        "double free ": r"double free (?:or corruption|detected)",
        "(): invalid ": r"(?:free|alloc|munmap_chunk)\(\): invalid ",
        "terminate called ": "",
        "stack smashing detected": "",
        "Assertion `": r"' failed",
        "Sanitizer: ": r"ERROR: \w+Sanitizer: ",
        "***Exception": "",
        "Not properly terminated": "",
        ": Abort": r"signal \(?6\b",
    },
)
JOB_ENDED = Kind(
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
    },
)
# Those that lead to others come first.
KINDS = (
    Kind(
        "descriptors",
        "that file descriptors ran out",
        "Raise the limit with ulimit -n, or open fewer devices at once.",
        {
            "oo many open files": "",
            "EMFILE": r"\bEMFILE\b",
            # IREE gives only the number of the error.
            "RESOURCE_EXHAUSTED": r"\(24\)",
            "received 0 items of ancdata": "",
        },
    ),
    Kind(
        "gpu-fault",
        "a GPU fault",
        "Read the runner's kernel log, and check its GPUs with gputop-tests doctor.",
        {
            " by GPU ": r"(?:Memory access fault|HW Exception) by GPU",
            "HSA_STATUS_ERROR_": r"_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL|FATAL)",
            "Memobj map does not have ptr": "",
            "hipError": r"hipError(?:IllegalAddress|LaunchFailure|LaunchTimeOut|ECC)",
            "amdgpu": r"amdgpu.{0,200}(?:ring \S+ timeout|GPU reset|page fault|failed to remove hardware queue)",
            "NVRM: ": r"Xid|fallen off the bus",
            "CUDA_ERROR_": r"CUDA_ERROR_(?:ILLEGAL|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC|MISALIGNED|HARDWARE|ASSERT)",
            "illegal memory access": "",
            "unspecified launch failure": "",
            "device-side assert triggered": "",
            "uncorrectable ECC error": "",
            "launch timed out and was terminated": "",
            "ERROR_DEVICE_LOST": "",
            "GPUCommandBufferCallbackError": "",
            "GPU Hang": "",
        },
    ),
    Kind(
        "out-of-memory",
        "that memory ran out",
        "Run fewer tests at once.",
        {
            "ut of memory": r"(?:CUDA|HIP|GPU|MPS backend|error:) out of memory|Out of memory: Kill",
            "OutOfMemory": r"hipErrorOutOfMemory|OutOfMemoryError[:(]",
            "_ERROR_OUT_OF_": r"_ERROR_OUT_OF_\w*MEMORY",
            "OOMKilled": r"OOMKilled(?!\W+false)",
            "Cannot allocate memory": "",
            "std::bad_alloc": "",
        },
    ),
    Kind("disk-full", "that a disk or /dev/shm filled up", "", {"No space left on device": ""}),
    Kind(
        "collective-timeout",
        "that a collective operation timed out",
        "One rank did not join it: compare the ranks' last output.",
        {"collective operation timeout": "", "Timed out waiting": r"ms for (?:recv|send) operation"},
    ),
    ABORT,
    Kind(
        "timeout",
        "that a test's timeout fired",
        "",
        {"Timeout": r"Timeout \(\d[\d:.]*\)!|\+ Timeout \+|Failed: Timeout|\*\*\*Timeout", "Test timed out: ": ""},
    ),
    RETRY_LOOP,
    JOB_ENDED,
)

_Sign = tuple[str, re.Pattern[str], Kind]
_SIGNS = [(cue, re.compile(pattern), kind) for kind in KINDS for cue, pattern in kind.signs.items()]
# A command being echoed, or a test that passed, only mentions the message.
_MENTION = re.compile(r"^\++ (?!.*\+ Timeout \+)|^\$ |^##\[group\]|::.*PASSED|PASSED.*::")


def signs_in(block: str) -> list[_Sign]:
    """Those worth trying on each line of a block; usually none."""
    return [sign for sign in _SIGNS if sign[0] in block]


class Causes:
    """The first line of each kind, and how many there were."""

    def __init__(self) -> None:
        self.found: dict[str, Cause] = {}

    def take(self, number: int, text: str, signs: list[_Sign]) -> bool:
        """Returns whether this is the first line to say that the job was ended."""
        matched: dict[str, tuple[Kind, str]] = {}
        for cue, pattern, kind in signs:
            if (at := text.find(cue)) >= 0:
                near = text if len(text) <= MAX_TEXT else text[max(at - 60, 0) : at + 120]
                if pattern.search(text[max(at - 300, 0) : at + 300]) and not _MENTION.search(text[:MAX_TEXT]):
                    matched.setdefault(kind.name, (kind, near))
        for kind, near in matched.values():
            if kind.name in self.found:
                self.found[kind.name].count += 1
            else:
                self.found[kind.name] = Cause(kind, number, near.removeprefix("##[error]"))
        return JOB_ENDED.name in matched and self.found[JOB_ENDED.name].count == 1

    def in_order(self) -> list[Cause]:
        return [self.found[kind.name] for kind in KINDS if kind.name in self.found]
