"""GPU faults, OOM kills and hung tasks from the kernel's log.

A message is rebuilt from the numbers and names that its pattern picks out. No other text of the log is kept, so
nothing sensitive can reach a public CI log.
"""

from __future__ import annotations

import errno
import os
import re
import sys
import time

from gputop_tests.model.events import KernelMessage

MAX_LINE_CHARACTERS = 2048
# The rest of a flood waits for later polls.
MAX_RECORDS_PER_POLL = 500
# A faulting kernel logs the same fault for each of its waves.
_REPEAT_S = 30.0
_RECORD_BYTES = 8192
_RECORD = re.compile(r"\d+,\d+,(\d{1,20}),[^;]*;")

_PID = r"\d{1,10}"
_ADDRESS = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}"
_CARD = re.compile(rf"(?:amdgpu|radeon) ({_ADDRESS}\.[0-7])")
_AMD_PROCESS = re.compile(rf"[Pp]rocess (.{{1,16}}?) pid:? ({_PID})")
_XID_PROCESS = re.compile(rf"pid=({_PID})(?:, name=([^,]{{1,16}}))?", re.ASCII)
_XIDS = {
    8: "the GPU stopped working on a job",
    13: "an engine exception, such as an address out of range",
    31: "a page fault: a kernel used a bad GPU address",
    43: "a job was stopped after a fault in it",
    45: "clean-up after an earlier error or a killed process",
    48: "a double-bit ECC error",
    63: "a memory row is to be retired",
    64: "a memory row could not be retired",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    109: "a context switch timed out",
    119: "the GSP firmware timed out",
    120: "a GSP firmware error",
    154: "the GPU needs a recovery action",
}
# These Xids are an application's mistake, and leave the card healthy.
_APPLICATION_XIDS = (13, 31, 43, 45)

_RING = r"ring ([A-Za-z0-9_.]{1,24}) timeout"
# Each kind of AMD message, its pattern, and what happened, with the pattern's groups filled in.
_AMD_LINES = (
    ("gpu-ring-timeout", rf"{_RING}, but soft recovered", "a job on ring {} timed out and was cancelled"),
    ("gpu-ring-timeout", rf"{_RING}, signaled seq", "a job on ring {} timed out"),
    ("gpu-reset", r"GPU reset begin", "a reset began"),
    ("gpu-reset", r"GPU reset\((\d{1,10})\) (succeeded|failed)", "reset {} {}"),
    ("gpu-reset", r"VRAM is lost", "the contents of VRAM were lost in a reset"),
    ("gpu-page-fault", r"\] (?:retry |no-retry )?page fault \(src_id:", "a page fault at a bad GPU address"),
    # The line after a fault or a timeout.
    ("gpu-process", r"(?:amdgpu|\*ERROR\*).*[Pp]rocess .{1,16} pid:? \d+ thread ", "the fault happened"),
    (
        "gpu-queue",
        r"qcm fence wait loop timeout expired|unsuccessful queues preemption|Queue preemption time out",
        "compute queues would not stop",
    ),
    (
        "gpu-queue",
        r"Failed to evict (?:process queues|queue)|failed to remove hardware queue from MES",
        "a compute queue could not be evicted or removed",
    ),
    (
        "gpu-firmware",
        r"MES(?:\(\d\))? failed to respon|MES might be in unrecoverable state",
        "the firmware scheduler (MES) is stuck",
    ),
    (
        "gpu-oversubscribed",
        r"Runlist is getting oversubscribed",
        "too many processes or queues share it, which makes it slow",
    ),
)
_XID = rf"NVRM: Xid \((?:PCI:)?({_ADDRESS})(?:\.\d)?(?: GPU-I:\d+)?[^)]{{0,20}}\): (\d{{1,4}}),"
_OOM_KILL = rf"Killed process ({_PID})(?:, UID \d+,)? \((.{{1,16}}?)\)"
_HUNG_TASK = rf"task (.{{1,40}}):({_PID}) blocked (?:in I/O wait )?for more than (\d{{1,10}}) seconds"


def recognise(line: str) -> KernelMessage | None:
    """The message in one line of the log, whatever its prefix."""
    line = line[:MAX_LINE_CHARACTERS]
    for kind, pattern, template in _AMD_LINES:
        if found := re.search(pattern, line, re.ASCII):
            return _amd(kind, template.format(*found.groups()), line)
    if found := re.search(_XID, line, re.ASCII):
        return _xid(found[1], int(found[2]), line)
    if "NVRM: API mismatch" in line:
        summary = "NVIDIA: a process's libraries are not the version of the kernel module."
        return KernelMessage(kind="gpu-driver-mismatch", summary=summary, pid=None)
    if found := re.search(_OOM_KILL, line, re.ASCII):
        summary = f"Out of memory: the kernel killed pid {found[1]}{_name(found[2])}."
        return KernelMessage(kind="oom-kill", summary=summary, pid=int(found[1]))
    if found := re.search(_HUNG_TASK, line, re.ASCII):
        summary = f"Thread {found[2]}{_name(found[1])} has been blocked in the kernel for more than {found[3]} s."
        return KernelMessage(kind="hung-task", summary=summary, pid=int(found[2]))
    return None


def _amd(kind: str, what: str, line: str) -> KernelMessage:
    card, process = _CARD.search(line), _AMD_PROCESS.search(line)
    pid = int(process[2]) if process else 0
    subject = f"AMD GPU {card[1]}" if card else "AMD GPU"
    culprit = f", in pid {pid}{_name(process[1])}" if process and pid else ""
    return KernelMessage(kind=kind, summary=f"{subject}: {what}{culprit}.", pid=pid or None)


def _xid(card: str, number: int, line: str) -> KernelMessage:
    process = _XID_PROCESS.search(line)
    meaning = f", {_XIDS[number]}" if number in _XIDS else ""
    culprit = f", in pid {process[1]}{_name(process[2])}" if process else ""
    summary = f"NVIDIA GPU {card}: Xid {number}{meaning}{culprit}."
    return KernelMessage(kind="gpu-xid", summary=summary, pid=int(process[1]) if process else None)


def _name(text: str | None) -> str:
    """A process's name, in brackets. Processes choose their own, so only plain characters stay."""
    return f" ({re.sub(r'[^A-Za-z0-9_.:/+ -]', '?', text)})" if text else ""


def harms_the_gpu(message: KernelMessage) -> bool:
    """Whether the message tells of a sick card or driver, rather than of one process's mistake."""
    if message.kind == "gpu-xid":
        return not any(f"Xid {number}," in message.summary for number in _APPLICATION_XIDS)
    return message.kind in ("gpu-ring-timeout", "gpu-reset", "gpu-queue", "gpu-firmware")


class KernelLog:
    def __init__(self, since_s: float = 0.0, path: str = "/dev/kmsg") -> None:
        """Follow the log from ``since_s`` seconds ago."""
        self.unavailable: str | None = None
        # Whether the last poll reached the end.
        self.caught_up = True
        self._descriptor: int | None = None
        self._from_s = time.monotonic() - since_s if since_s else 0.0
        self._told_at: dict[str, float] = {}
        if sys.platform != "linux":
            self.unavailable = "The kernel log is read only on Linux."
            return
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if not since_s:
                os.lseek(self._descriptor, 0, os.SEEK_END)
        except OSError as error:
            self._give_up(path, error)

    def poll(self) -> list[KernelMessage]:
        messages = []
        for record in self._records():
            header = _RECORD.match(record)
            # Indented lines add details to the record before them.
            if not header:
                continue
            logged_s = int(header[1]) / 1e6
            if logged_s < self._from_s or not (message := recognise(record[header.end() :])):
                continue
            self._told_at = {summary: at for summary, at in self._told_at.items() if logged_s - at < _REPEAT_S}
            if message.summary not in self._told_at:
                self._told_at[message.summary] = logged_s
                # The log's clock drifts, so it dates only what came before we opened it.
                if self._from_s:
                    message.time -= max(0.0, time.monotonic() - logged_s)
                messages.append(message)
        return messages

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _records(self) -> list[str]:
        """Each read of /dev/kmsg gives one whole record."""
        records: list[str] = []
        while self._descriptor is not None and len(records) < MAX_RECORDS_PER_POLL:
            try:
                data = os.read(self._descriptor, _RECORD_BYTES)
            except BlockingIOError:
                break
            except BrokenPipeError:
                # The ring overwrote records that we had not read; the next read goes on from the oldest.
                continue
            except OSError as error:
                self._give_up("the kernel log", error)
                break
            if not data:
                break
            records += data.decode("utf-8", "replace").splitlines()
        self.caught_up = len(records) < MAX_RECORDS_PER_POLL
        return records

    def _give_up(self, what: str, error: OSError) -> None:
        self.close()
        remedy = "in Docker, add --device /dev/kmsg --cap-add SYSLOG"
        if error.errno in (errno.EPERM, errno.EACCES):
            remedy = f"run 'sudo sysctl kernel.dmesg_restrict=0'; {remedy}"
        self.unavailable = f"Cannot read {what} ({error.strerror}), so GPU faults go unseen. To see them, {remedy}."
