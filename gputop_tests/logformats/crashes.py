"""What a dying process prints: the one table of crash signatures, for live output and saved logs alike."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping

# Each key is a piece of text, which is cheap to look for. Its value is a pattern that the line must then match too.
Signs = Mapping[str, str]

OUT_OF_FILES: Signs = {
    "oo many open files": "",
    "EMFILE": r"\bEMFILE\b",
    "rrno": r"[Ee]rrno[ :=]*24\b",
    # IREE gives only the number of the error.
    "(24)": r"(?:EXHAUSTED|[Ff]ailed to |[Ee]rror ?(?=\(24)).*\(24\)",
    "received 0 items of ancdata": "",
}
GPU_FAULT: Signs = {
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
}
OUT_OF_MEMORY: Signs = {
    "ut of memory": r"(?:CUDA|HIP|GPU|MPS backend|error:) out of memory|Out of memory: Kill",
    "OutOfMemory": r"hipErrorOutOfMemory|OutOfMemoryError[:(]",
    "_ERROR_OUT_OF_": r"_ERROR_OUT_OF_\w*MEMORY",
    "OOMKilled": r"OOMKilled(?!\W+false)",
    "Cannot allocate memory": "",
    "std::bad_alloc": "",
}
DISK_FULL: Signs = {"No space left on device": ""}
COLLECTIVE_TIMEOUT: Signs = {
    "collective operation timeout": "",
    "Timed out waiting": r"ms for (?:recv|send) operation",
}
# Why a process aborts itself.
FAILED_CHECK: Signs = {
    "corrupted ": r"corrupted (?:double-linked list|size vs|top size|unsorted)",
    "double free ": r"double free (?:or corruption|detected)",
    "(): ": r"^(?:free|malloc|realloc|munmap_chunk)\(\): |(?:free|alloc|munmap_chunk)\(\): invalid |\bwhat\(\): ",
    "terminate called ": "",
    "stack smashing detected": "",
    "Assertion ": r"Assertion [`'].*' failed|Assertion failed: .*, (?:function|file) ",
    "Sanitizer: ": r"ERROR: \w+Sanitizer: ",
}
# How Python, a shell or a test runner says that a signal ended a process.
FATAL_SIGNAL: Signs = {
    "Fatal Python error: ": "",
    "(core dumped)": "",
    "Aborted": r"(?:^|\d +|\.)Aborted(?:$|  )",
    "Abort trap: 6": "",
    "Segmentation fault": "",
    "Bus error": "",
    "***Exception": "",
    "Not properly terminated": "",
    ": Abort": r"signal \(?6\b",
}
# Healthy runs print these too, so they count only as the last words of a process that is known to have died.
OTHER_ERROR: Signs = {
    "CUDA error": "",
    "HIP error": "",
    "HSA_STATUS_ERROR": "",
    "out of memory": "",
    "corrupted": "",
    "Assertion": r"Assertion.*failed",
}
LAST_WORDS = (FAILED_CHECK, GPU_FAULT, OUT_OF_MEMORY, OTHER_ERROR)

# Only this much of a line on either side of a sign is matched, however long the line is.
_NEAR = 300
_FATAL = re.compile(r"^Fatal Python error: (.*)", re.MULTILINE)
_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}


def find(line: str, *tables: Signs) -> int | None:
    """The position at which the line shows one of these signs, or None."""
    for signs in tables:
        for cue, pattern in signs.items():
            if (at := line.find(cue)) >= 0 and re.search(pattern, line[max(at - _NEAR, 0) : at + _NEAR]):
                return at
    return None


def fatal_report(output: str) -> str:
    """faulthandler's last report."""
    start = output.rfind("Fatal Python error: ")
    return output[start:].partition("Extension modules")[0] if start >= 0 else ""


def signal_in(output: str) -> int | None:
    """The fatal signal that faulthandler's report names, for a worker whose exit status only its parent saw."""
    found = _FATAL.findall(output)
    return _SIGNALS.get(found[-1].strip()) if found else None
