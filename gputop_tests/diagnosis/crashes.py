"""Finds the cause behind a worker's death, which its last words often hide."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from gputop_tests.model.events import KernelMessage
from gputop_tests.model.text import one_line, plain

RAISE_FILE_LIMIT = "Raise it with 'ulimit -n 65536', or in Docker with --ulimit nofile=65536."

_OUT_OF_FILES = re.compile(r"Too many open files|EMFILE|[Ee]rrno[ :=]*24\b|(?:[Ff]ail|[Ee]rror|EXHAUSTED).*\(24\)")
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.MULTILINE)
_LAST_WORDS = re.compile(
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


def summary(
    subject: str,
    number: int | None,
    output: str,
    file_limit: int | None,
    warnings: Sequence[str],
    kernel: Sequence[KernelMessage],
    earlier_failures: str = "",
) -> str:
    """``warnings`` are the kinds of limit that the worker or the run had come near."""
    lines = plain(output).splitlines()
    sentences = [f"{subject} died {f'by {_name(number)}' if number else 'suddenly'}"]
    if words := next((line for line in reversed(lines) if _LAST_WORDS.search(line)), None):
        sentences[0] += f' after "{one_line(words.strip(), 200)}"'
    limit = f"file descriptor limit{f' ({file_limit} when last read)' if file_limit else ''}"
    # Running out of descriptors often fails one test and corrupts the heap for a later one, or for the exit.
    if proof := next(filter(_OUT_OF_FILES.search, [*lines, *reversed(earlier_failures.splitlines())]), None):
        sentences += [f'It had reached its {limit}: "{one_line(proof.strip(), 200)}"', RAISE_FILE_LIMIT]
    elif "file-limit" in warnings:
        sentences += [f"It was close to its {limit}", RAISE_FILE_LIMIT]
    elif kernel:
        sentences.append(f"The kernel logged: {kernel[-1].summary}")
    elif number == signal.SIGKILL and "memory-limit" in warnings:
        sentences.append("The run was close to its cgroup's memory limit, at which the kernel kills a process")
    elif number == signal.SIGKILL:
        sentences.append("gputop-tests did not send that signal; the kernel does when memory runs out")
    elif number == signal.SIGBUS and "shm-full" in warnings:
        sentences.append("/dev/shm was nearly full, which causes that signal. In Docker, raise --shm-size")
    return " ".join(sentence if sentence.endswith(".") else f"{sentence}." for sentence in sentences)


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
