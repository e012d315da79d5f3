"""Notices a family that burns CPU while nothing else about it changes, as a device synchronisation does."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

# A Python loop of a few lines is unlikely to show the same one this often.
SAMPLES_TO_CONFIRM = 8


@dataclass(frozen=True, slots=True)
class Spin:
    pid: int
    samples: int


class SpinTracker:
    """Samples are dear, so it asks for few until two of them agree."""

    def __init__(self, now_s: float) -> None:
        self.reset(now_s)

    def reset(self, now_s: float) -> None:
        """Something other than CPU time showed progress."""
        self.moved_at = self._sampled_at = self._first_at = now_s
        self._seen: Hashable = None
        self._samples = 0

    @property
    def has_enough(self) -> bool:
        return self._samples >= SAMPLES_TO_CONFIRM

    def wants_sample(self, now_s: float, hang_after_s: float) -> bool:
        if self.has_enough:
            return now_s - self._sampled_at >= min(hang_after_s / 4, 5)
        if self._samples >= 2:
            return now_s - self.moved_at >= hang_after_s - min(hang_after_s / 2, 5)
        return now_s - self._sampled_at >= hang_after_s / 2 - min(hang_after_s / 4, 2)

    def sampled(self, now_s: float, stack: Hashable) -> None:
        """``stack`` is None for work that is taken on trust."""
        if stack is None or stack != self._seen:
            if self._samples or stack is None:
                self.moved_at = self._sampled_at
            self._seen, self._samples, self._first_at = stack, 0, now_s
        self._samples += 1
        self._sampled_at = now_s

    def confirmed(self, now_s: float, hang_after_s: float) -> int:
        """How many samples agree, or 0 until there are enough over a long enough time."""
        long_enough = now_s - self.moved_at >= hang_after_s and now_s - self._first_at >= hang_after_s / 2
        return self._samples if long_enough and self.has_enough else 0
