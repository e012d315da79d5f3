"""A program that prints every thread's native frames as JSON, outermost first. It pauses the process."""

from __future__ import annotations

import json
import sys
from typing import Any

from pystack.engine import NativeReportingMode, get_process_threads


def main() -> None:
    threads = get_process_threads(int(sys.argv[1]), stop_process=True, native_mode=NativeReportingMode.ALL)
    json.dump([(each.tid, [_row(frame) for frame in each.native_frames]) for each in threads], sys.stdout)


def _row(frame: Any) -> tuple[int, str, str, str, str]:
    # Without debug data, its path is the library's.
    source = frame.path if frame.linenumber else ""
    return frame.address, frame.symbol, frame.library, source, str(frame.linenumber)
