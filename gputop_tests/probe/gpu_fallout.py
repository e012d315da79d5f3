"""Keeps what one test leaves on a GPU from costing the tests after it. Nothing here runs for a test that passes."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import Any

import pytest

from . import protocol
from .channel import Channel
from .tracker import Tracker

_OUT_OF_MEMORY = (
    r"(?i)out.?of.?(device.?)?memory|resource.?exhausted|alloc.?failed|ErrorMemoryAllocation|failed to allocate"
    r"|free memory on device|\bOOM\b"
)
# The monitor answers sooner than this, unless it can no longer hear us.
_ANSWER_S, _HOLD_S = 10.0, 120.0
_POLL_S, _POLLS_PER_QUESTION = 0.02, 10
# An answer waits for a fresh reading, so in a series of such failures it is used again for this long.
_HOLDERS_STAND_S = 10.0
_TESTS_PER_MESSAGE = 200


class GpuFallout:
    """``retire`` has this process replaced after its current test. It is None if that cannot be done."""

    def __init__(self, channel: Channel, tracker: Tracker, retire: Callable[[str], object] | None) -> None:
        self._channel = channel
        self._tracker = tracker
        self._retire = retire
        # Keep our own references, since tests patch modules.
        self._sleep, self._now = time.sleep, time.perf_counter
        self._tidy: Callable[[], None] | None = None
        self._questions = 0
        # The first test to fail with the context lost.
        self._first_to_fail: str | None = None
        # The last test to run out of memory, the holders that it was told of, and when they were read.
        self._holders: tuple[str, str, float] = ("", "", 0.0)
        tracker.on_failure.append(self._after_failure)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """After a stop, send every test's id, so that the monitor can list those that have not run."""
        items = session.items if self._channel.note(protocol.STOP) else []
        for start in range(0, len(items), _TESTS_PER_MESSAGE):
            self._channel.send("gpu", {"tests": [item.nodeid for item in items[start : start + _TESTS_PER_MESSAGE]]})

    def take_over(self) -> None:
        """For a process that replaces another: wait until that one's GPU memory is back.

        An xdist worker leaves if its GPU is dead while another worker's is not.
        """
        if self._must_leave():
            # Without a note, the controller would take this for a crash, and wait for the monitor's account of it.
            with contextlib.suppress(OSError):
                open(self._channel.path(f"{protocol.RETIRED}{self._channel.key}"), "w").close()
            self._channel.send("goodbye")
            os._exit(0)

    def _after_interrupt(self) -> None:
        """What the test had started is ended as it is tidied away, and that memory must be back too."""
        tidy, self._tidy, item = self._tidy, None, self._tracker.item
        assert tidy and item
        tidy()
        if self._must_leave() and self._retire:
            self._retire("its GPU is dead")
        if stop := self._channel.note(protocol.STOP):
            item.session.shouldfail = stop["reason"]

    def _must_leave(self) -> bool:
        return bool(self._ask({"asks": "gpu", "may_leave": self._channel.is_xdist_worker}, _HOLD_S).get("leave"))

    def _after_failure(self, report: pytest.TestReport, previous: str | None) -> None:
        """``previous`` is the test that this process ran before."""
        if self._tracker.after_end and not self._tidy:
            self._tidy, self._tracker.after_end = self._tracker.after_end, self._after_interrupt
        # Another plugin's report may be unable to render itself.
        with contextlib.suppress(Exception):
            text = self._lost_context(report.nodeid, previous)
            if report.failed and (text := text or self._out_of_memory(report, previous)):
                if hasattr(report.longrepr, "addsection"):
                    report.longrepr.addsection("gputop-tests", text)  # type: ignore[union-attr]
                else:
                    report.longrepr = f"{report.longreprtext}\n\ngputop-tests: {text}"

    def _lost_context(self, test: str, previous: str | None) -> str:
        from .gpu_context import lost_with

        error = lost_with()
        if not error:
            self._first_to_fail = None
        if not error or self._first_to_fail == test:
            return ""
        if self._first_to_fail:
            return f"This failure follows from {self._first_to_fail}, where the GPU context was lost ({error})."
        self._first_to_fail = test
        question = {"asks": "context", "error": error, "test": test, "previous": previous}
        answer = self._ask({**question, "can_retire": bool(self._retire)}, _ANSWER_S)
        if self._retire and answer.get("retire"):
            self._retire(f"its GPU context was lost ({error})")
        return str(answer.get("text", f"The GPU context is lost ({error})."))

    def _out_of_memory(self, report: pytest.TestReport, previous: str | None) -> str:
        # A server that the test started says so in the captured output.
        if not re.search(_OUT_OF_MEMORY, report.longreprtext + report.capstdout + report.capstderr + report.caplog):
            return ""
        test, text, read_at = self._holders
        if test not in (previous, report.nodeid) or self._now() - read_at > _HOLDERS_STAND_S:
            text, read_at = self._ask({"asks": "holders"}, _ANSWER_S).get("text", ""), self._now()
        self._holders = report.nodeid, text, read_at
        return text

    def _ask(self, question: dict[str, Any], patience_s: float) -> dict[str, Any]:
        """Returns the monitor's answer, or nothing. The question is repeated, which shows that this is no hang."""
        channel, self._questions = self._channel, self._questions + 1
        item = self._tracker.item
        if item and hasattr(item.config.hook, "pytest_timeout_cancel_timer"):
            # pytest-timeout does this just after a failure's report. Its timer must not fire while we wait.
            item.config.hook.pytest_timeout_cancel_timer(item=item)
        number = f"{id(self)}-{self._questions}"
        with contextlib.suppress(OSError):
            for poll in range(round(patience_s / _POLL_S)):
                if (answer := channel.ended(channel.pid, protocol.ANSWER)) and answer["number"] == number:
                    return answer
                if poll % _POLLS_PER_QUESTION == 0:
                    os.kill(channel.monitor or channel.pid, 0)
                    channel.send("gpu", {**question, "number": number})
                self._sleep(_POLL_S)
        return {}
