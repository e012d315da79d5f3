"""What the checks found, as text and as JSON."""

from __future__ import annotations

import json
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TextIO

from gputop_tests.model.codec import to_plain
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import one_line, plural, size
from gputop_tests.sources.gpus.notices import name_gpus
from gputop_tests.sources.gpus.readings import Instance

_COLOURS = {"ok": "32", "warn": "33", "fail": "1;31"}
_LISTED = 6


@dataclass(frozen=True, slots=True)
class Check:
    status: Literal["ok", "warn", "fail"]
    detail: str


@dataclass(frozen=True, slots=True)
class Findings:
    gpus: tuple[Gpu, ...]
    # Each GPU's MIG instances.
    slices: tuple[tuple[Instance, ...], ...]
    checks: dict[str, Check]

    @property
    def passed(self) -> bool:
        return all(check.status != "fail" for check in self.checks.values())


def some_of(items: Sequence[str], separator: str = "; ") -> str:
    return separator.join([*items[:_LISTED], *([f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else [])])


def as_json(findings: Findings) -> str:
    gpus = [
        to_plain(gpu) | ({"mig_instances": [each._asdict() for each in slices]} if slices else {})
        for gpu, slices in zip(findings.gpus, findings.slices, strict=True)
    ]
    checks = [{"name": name, **to_plain(check)} for name, check in findings.checks.items()]
    return json.dumps({"gpus": gpus, "checks": checks}, default=to_plain, indent=2)


def as_text(findings: Findings, stream: TextIO) -> str:
    """Format the findings, wrapped and coloured if ``stream`` is a terminal. In a log, each check is one line."""
    terminal = stream.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [*_gpu_table(findings), ""] if findings.gpus else []
    name_width = max(map(len, findings.checks))
    indent = name_width + 8
    for name, check in findings.checks.items():
        detail = one_line(check.detail, 4000)
        if terminal:
            width = max(shutil.get_terminal_size().columns - indent, 30)
            wrapped = textwrap.wrap(detail, width, break_long_words=False, break_on_hyphens=False)
            detail = f"\n{'':{indent}}".join(wrapped)
        status = f"\x1b[{_COLOURS[check.status]}m{check.status:4}\x1b[0m" if colour else f"{check.status:4}"
        lines.append(f"{status}  {name:{name_width}}  {detail}")
    counts = Counter(check.status for check in findings.checks.values())
    outcome = f"{plural(counts['fail'], 'check')} failed" if counts["fail"] else "No check failed"
    lines += ["", f"{outcome}; {plural(counts['warn'], 'warning')}." if counts["warn"] else f"{outcome}."]
    return "\n".join(lines)


def _gpu_table(findings: Findings) -> Iterator[str]:
    rows = []
    # A card's partitions share a row.
    for _, group in groupby(findings.gpus, lambda gpu: gpu.card if gpu.shared_load else gpu.index):
        members = list(group)
        gpu = max(members, key=lambda gpu: gpu.vram_used or 0)
        readings = [
            gpu.fault or f"{'?' if gpu.busy_pct is None else gpu.busy_pct}% busy",
            "" if gpu.fault else _memory(gpu.vram_used, gpu.vram_total),
            "" if gpu.power_w is None else f"{gpu.power_w:.0f} W",
            "" if gpu.temperature_c is None else f"{gpu.temperature_c:.0f} C",
        ]
        rows.append([name_gpus([member.index for member in members]), gpu.name, gpu.card, *readings])
        for each in findings.slices[gpu.index]:
            rows.append(["", f"MIG instance {each.id}", "", "", _memory(each.vram_used, each.vram_total), "", ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()


def _memory(used: int | None, total: int | None) -> str:
    return f"{'?' if used is None else size(used)} / {'?' if total is None else size(total)}"
