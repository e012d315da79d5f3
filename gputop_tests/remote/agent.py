"""The far side of a connection: it sends the events and evidence of feeds, and takes commands for them."""

from __future__ import annotations

import itertools
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence

import psutil

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command, Feed
from gputop_tests.model.text import plain, shorten
from gputop_tests.model.thinning import Thinning
from gputop_tests.recording.reader import evidence_in
from gputop_tests.remote import wire

_POLL_S = 0.1
# Once the link is this far behind, samples, stacks and output are left out. Every other event is still sent.
_BACKLOG_BYTES = 256 * 1024
# Native stacks and the hook's output are added to an evidence file after its event.
_FOLLOW_EVIDENCE_S = 120.0
_HOOK_TRAVEL_S = 4.0


def identity(pid: int) -> str:
    """Return an id that tells a process from a later one with the same pid, even if the clock is changed."""
    try:
        booted_at = psutil.boot_time() if psutil.LINUX else 0.0
        return f"{pid}@{psutil.Process(pid).create_time() - booted_at:.2f}"
    except (psutil.Error, OSError, ValueError):
        return str(pid)


class Agent:
    def __init__(self) -> None:
        # Nothing else in this process, and no child, may read or write the connection.
        self._channel = wire.Channel(os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0))
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), 0)
            os.dup2(null.fileno(), 1)
        self._heard_at = time.monotonic()
        self._numbers = itertools.count(1)
        self._streams: dict[int, _Stream] = {}
        self._hook_calls: deque[bytes] = deque()
        self._hook_answers: dict[int, queue.SimpleQueue[str]] = {}
        self._joined_at = time.time()
        self.is_open = True
        # The near side left on purpose, so no recording needs to be kept here for it.
        self.said_bye = False

    def orders(self) -> wire.Orders | None:
        self._channel.send(wire.pack("beat", 0))
        while self.is_open:
            for message in self._exchange():
                if message.kind == "watch":
                    return message.read(wire.Orders)
        return None

    def refuse(self, why: str) -> None:
        self._channel.send(wire.pack("error", why))
        while self.is_open and self._channel.unsent:
            self._exchange()

    def serve(self, feeds: Callable[[], Sequence[Feed]], beat: Callable[[], int]) -> None:
        """Send the feeds' events and obey commands, until the near side leaves or falls silent."""
        channel = self._channel
        channel.send(wire.pack("hello", len(feeds())))
        self._heard_at, beat_at = time.monotonic(), 0.0
        while self.is_open:
            is_beat = time.monotonic() >= beat_at
            # Hook calls are taken before the events and sent after them, so that a verdict arrives before its hook
            # call.
            hook_calls = [self._hook_calls.popleft() for _ in range(len(self._hook_calls))]
            for stream in self._streams.values():
                channel.send(stream.take(len(channel.unsent) > _BACKLOG_BYTES, is_beat))
            channel.send(b"".join(hook_calls))
            if is_beat:
                beat_at = time.monotonic() + wire.BEAT_EVERY_S
                known = {stream.feed: stream for stream in self._streams.values()}
                streams = [known.get(feed) or _Stream(feed, next(self._numbers), self._joined_at) for feed in feeds()]
                self._streams = {stream.number: stream for stream in streams}
                channel.send(wire.pack("beat", beat()))
            for message in self._exchange():
                self._obey(message)

    def hook(self, event: ev.Event, timeout_s: float) -> str:
        """Runs the user's hook on the near side. For any thread; it blocks, so that a kill comes after the hook."""
        number = next(self._numbers)
        answers = self._hook_answers[number] = queue.SimpleQueue[str]()
        self._hook_calls.append(wire.pack("hook", event.time, number))
        try:
            return answers.get(timeout=timeout_s + _HOOK_TRAVEL_S)
        except queue.Empty:
            return "[The hang hook's output did not come back over the connection.]\n"
        finally:
            del self._hook_answers[number]

    def _obey(self, message: wire.Message) -> None:
        if message.kind == "command" and (stream := self._streams.get(message.run)):
            stream.feed.send(message.read(Command))
        elif message.kind == "hooked" and (answers := self._hook_answers.get(message.run)):
            answers.put(message.read(str))
        elif message.kind == "bye":
            self.is_open, self.said_bye = False, True

    def _exchange(self) -> list[wire.Message]:
        if messages := self._channel.exchange(_POLL_S):
            self._heard_at = time.monotonic()
        if self._channel.has_ended or time.monotonic() - self._heard_at >= wire.FAR_PATIENCE_S:
            self.is_open = False
        return messages


class _Stream:
    """Turns one feed's events and evidence files into messages."""

    def __init__(self, feed: Feed, number: int, joined_at: float) -> None:
        self.feed, self.number = feed, number
        self._joined_at = joined_at
        self._info: wire.RunInfo | None = None
        self._folder = ""
        # For each evidence file, the text that was last sent and the time until which the file is followed.
        self._evidence: dict[str, tuple[str, float]] = {}
        self._thinning = Thinning()

    def take(self, is_behind: bool, check_evidence: bool) -> bytes:
        lines = []
        for event in self.feed.poll():
            if isinstance(event, ev.RunStart):
                self._folder, self._evidence = event.out, {}
                self._info = self._info or wire.RunInfo(identity(event.pid), self._joined_at)
                lines.append(wire.pack("run", self._info, self.number))
            elif isinstance(event, ev.RunEnd):
                lines += map(self._evidence_if_changed, list(self._evidence))
                self._evidence = {}
            elif isinstance(event, ev.Verdict | ev.Dump | ev.Kill | ev.Crash | ev.Slow) and event.evidence:
                self._evidence.setdefault(event.evidence, ("", time.monotonic() + _FOLLOW_EVIDENCE_S))
                lines.append(self._evidence_if_changed(event.evidence))
            if passed := self._thinning.passed(event, is_behind):
                lines.append(wire.pack("event", codec.encode(passed), self.number))
        if check_evidence:
            lines += map(self._evidence_if_changed, list(self._evidence))
        return b"".join(lines)

    def _evidence_if_changed(self, name: str) -> bytes:
        sent, until = self._evidence.pop(name)
        text = evidence_in(self._folder, name) or ""
        if time.monotonic() < until:
            self._evidence[name] = text, until
        if not text or text == sent:
            return b""
        short = shorten(plain(text), wire.MAX_EVIDENCE_CHARACTERS, "\n[... too long to copy ...]\n")
        return wire.pack("evidence", wire.Evidence(name, short), self.number)
