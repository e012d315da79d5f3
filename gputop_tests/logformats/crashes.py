"""What a dying process prints."""

from __future__ import annotations

import re
import signal

OUT_OF_FILES = re.compile(r"Too many open files|EMFILE|[Ee]rrno[ :=]*24\b|(?:[Ff]ail|[Ee]rror|EXHAUSTED).*\(24\)")
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.MULTILINE)
LAST_WORDS = re.compile(
    r"corrupted|double free|free\(\): |malloc\(\): |terminate called|what\(\):|Assertion.*failed|Memory access fault"
    r"|out of memory|stack smashing|HSA_STATUS_ERROR|CUDA error|HIP error"
)
_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}


def fatal_report(output: str) -> str:
    """faulthandler's last report."""
    start = output.rfind("Fatal Python error: ")
    return output[start:].partition("Extension modules")[0] if start >= 0 else ""


def signal_in(output: str) -> int | None:
    """From faulthandler's report, for a worker whose exit status only its parent saw."""
    found = _FATAL.findall(output)
    return _SIGNALS.get(found[-1].strip()) if found else None
