"""One short look at a process tree, for ``dump``. A run's owner has watched for longer, so it is asked first."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from gputop_tests.attach import ownership
from gputop_tests.attach.control import OwnerLine
from gputop_tests.attach.target import Attached
from gputop_tests.diagnosis.case import Level
from gputop_tests.diagnosis.progress.clocks import Progress
from gputop_tests.diagnosis.progress.effort import Effort
from gputop_tests.diagnosis.words.phrases import wait_word
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.local_feed import LocalFeed
from gputop_tests.engine.monitor import Monitor
from gputop_tests.model import events as ev
from gputop_tests.model.errors import UserError
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.ports import Command
from gputop_tests.model.processes import Call
from gputop_tests.model.render import stack_text
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.state import RunState, Worker
from gputop_tests.model.text import duration, one_line
from gputop_tests.recording.masking import masked_command
from gputop_tests.sources.host.discovery import Found
from gputop_tests.sources.runners import outside_runners

_QUIET_S, _LOOK_S, _UNDECIDED_LOOK_S = 1.5, 2.2, 3.5
# The look lasts only seconds, so the patience stays long: a wait whose timeout is due within it is not a hang.
_PATIENCE_S = 600.0
_LONGEST_LOOK_S, _OWNER_PATIENCE_S, _DUMP_PATIENCE_S = 8.0, 5.0, 25.0
_WORST_FIRST = ("hang", "suspect", "waiting", "suspended", "debugger", "ending", "working", "idle")

# Reads events, waiting up to the given seconds. It returns None once there will be no more.
_Read = Callable[[float], Sequence[ev.Event] | None]


@dataclass(frozen=True)
class WorkerSnapshot:
    """One worker. The field names are those of ``dump --json``."""

    worker: str
    pid: int
    status: str
    test: str | None
    phase: str
    quiet_s: float
    summary: str
    kind: str | None = None
    confidence: str | None = None
    remedy: str | None = None
    facts: tuple[str, ...] = ()
    chain: tuple[str, ...] = ()
    place: Frame | None = None
    stacks: tuple[StackGroup, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    watched_s: float
    by_owner: bool
    sights: list[WorkerSnapshot]
    gpus: tuple[Gpu, ...]
    warnings: list[str]


def take_snapshot(run: Found, settings: Settings) -> Snapshot:
    if owner := ownership.find_owner(run.pid):
        line = owner.connection and OwnerLine(owner.connection, attended=False)
        if line and not settings.readonly and (snapshot := _ask_owner(run, line)):
            return snapshot
        if line:
            line.close()
        # Do not pause the workers: the owner would not know of the pause, and would take it for progress.
        settings = settings._replace(readonly=True)
    return _look(run, settings)


def _ask_owner(run: Found, line: OwnerLine) -> Snapshot | None:
    state, joined = RunState(), time.time()
    # The owner sends us no past samples, so wait for a fresh one to learn each worker's status.
    _follow(
        line.read, state, lambda: state.link is not None and state.now > joined and _sampled(state), _OWNER_PATIENCE_S
    )
    try:
        family = {run.pid, *(child.pid for child in run.handle.children(recursive=True))}
    except psutil.Error:
        return None
    workers = [worker for worker in _live(state) if worker.start.pid in family]
    if state.start is None or state.link is None or not workers or joined - state.start.time < _LOOK_S:
        return None
    return _conclude(line.read, line.send, state, workers, by_owner=True)


def _look(run: Found, settings: Settings) -> Snapshot:
    journal, feed, target = Journal(None), LocalFeed("", lambda _command: None), Attached(run)
    journal.sinks.append(feed)
    runners = [target.logs, *outside_runners()]
    monitor = Monitor(
        target, settings._replace(hang_after=_QUIET_S, patience=_PATIENCE_S), journal, runners, is_brief=True
    )
    engine = threading.Thread(target=monitor.run, name="engine", daemon=True)
    engine.start()
    state, doubtful = RunState(), list[Worker]()

    def read(wait_s: float) -> Sequence[ev.Event]:
        time.sleep(wait_s / 4)
        return feed.poll()

    def unproven() -> list[Worker]:
        """The workers that count as working only because no look has yet told their work from a spin."""
        working = (each for each in _live(state) if each.sample and each.sample.status == "working")
        return [each for each in working if not _is_proven(monitor.progress_of(each.start.pid))]

    def seen_enough() -> bool:
        since = max((worker.start.time for worker in _live(state)), default=state.now)
        # On a busy machine a quiet worker's verdict comes late. It may be a certain hang, so wait longer for it.
        rows = [worker.sample for worker in _live(state) if worker.sample]
        undecided = any(row.status == "waiting" and row.wait != wait_word(Call.SLEEP) for row in rows)
        is_time = state.now - since >= (_UNDECIDED_LOOK_S if undecided else _LOOK_S)
        doubtful[:] = unproven()
        return _sampled(state) and is_time and not doubtful

    try:
        _follow(read, state, seen_enough, _LONGEST_LOOK_S)
        if state.end:
            raise UserError(f"Process {run.pid} ended while it was being watched.")
        for worker in doubtful:
            worker.sample = worker.sample and replace(worker.sample, status="waiting")
        return _conclude(read, monitor.send, state, _live(state), by_owner=False)
    finally:
        monitor.leave()
        engine.join(3.0)


def _is_proven(progress: Progress | None) -> bool:
    if progress is None or time.monotonic() - progress.began_at < _QUIET_S:
        return True
    is_healthy = progress.finding is not None and progress.finding.level is Level.HEALTHY
    has_worked = progress.proven_at > progress.began_at and not progress.is_watched
    return is_healthy or (has_worked and progress.effort is Effort.WORK)


def _conclude(
    read: _Read, send: Callable[[Command], None], state: RunState, workers: list[Worker], by_owner: bool
) -> Snapshot:
    """Ask for a dump of each busy worker, and build the snapshot from the answers."""
    watched_s = state.now - state.start.time if state.start else 0.0
    # The dump's own pause must not change what is said of the time before it.
    before = [(worker, replace(worker)) for worker in workers]
    busy = [(worker, was) for worker, was in before if not was.sample or was.sample.status != "idle"]
    for worker, _ in busy:
        send(Command("dump", worker.start.worker))

    def answered() -> bool:
        return all(
            now.ended or (now.dump is not was.dump and now.dump and now.dump.reason == "user") for now, was in busy
        )

    _follow(read, state, answered, _DUMP_PATIENCE_S)
    sights = [_sight(was, now.dump if now.dump is not was.dump else None, by_owner) for now, was in before]
    sights.sort(key=lambda each: _WORST_FIRST.index(each.status) if each.status in _WORST_FIRST else 0)
    warnings = list(dict.fromkeys(notice.summary for notice in state.notices if notice.kind != "no-gpu"))
    return Snapshot(watched_s, by_owner, sights, state.gpus, warnings)


def _sight(worker: Worker, dump: ev.Dump | None, by_owner: bool) -> WorkerSnapshot:
    name = worker.start.worker
    row = worker.sample or ev.WorkerSample(name, "working", "call")
    verdict = worker.incident.event if worker.incident else None
    summary = f"{name} has no test to run." if row.status == "idle" else f"{name} could not be read."
    sight = WorkerSnapshot(name, worker.start.pid, row.status, row.test, row.phase, row.quiet_s, summary)
    if told := dump or (verdict if isinstance(verdict, ev.Verdict) else None):
        sight = replace(sight, summary=told.summary, facts=told.facts, chain=told.chain, place=told.place)
        sight = replace(sight, test=told.test, phase=told.phase, stacks=told.stacks)
    if not isinstance(verdict, ev.Verdict):
        return sight
    confidence = verdict.confidence if isinstance(verdict, ev.Hang) else None
    if by_owner or confidence == "certain":
        return replace(sight, status=verdict.type, kind=verdict.kind, confidence=confidence, remedy=verdict.remedy)
    # After only a few seconds, no verdict but a certain hang can be trusted.
    return replace(sight, status="waiting")


def _follow(read: _Read, state: RunState, done: Callable[[], bool], patience_s: float) -> None:
    give_up_at = time.monotonic() + patience_s
    while not done() and state.end is None and time.monotonic() < give_up_at and (events := read(0.2)) is not None:
        for event in events:
            state.apply(event)


def _live(state: RunState) -> list[Worker]:
    return [worker for worker in state.workers.values() if not worker.ended]


def _sampled(state: RunState) -> bool:
    return all(worker.sample for worker in _live(state))


def as_json(run: Found, snapshot: Snapshot) -> dict[str, Any]:
    return {
        "pid": run.pid,
        "command": masked_command(run.command),
        "watched_s": round(snapshot.watched_s, 1),
        "summary": snapshot.sights[0].summary if snapshot.sights else "No worker was seen.",
        "workers": snapshot.sights,
        "gpus": snapshot.gpus,
        "warnings": snapshot.warnings,
    }


def as_text(run: Found, snapshot: Snapshot) -> str:
    by = " by the run's own monitor" if snapshot.by_owner else ""
    lines = [
        f"pid {run.pid}: {one_line(shlex.join(masked_command(run.command)), 200)}",
        f"Watched for {duration(snapshot.watched_s)}{by}.",
    ]
    if not snapshot.by_owner and any(sight.status == "waiting" for sight in snapshot.sights):
        lines[-1] += f" That is too short to tell a hang from a slow test; for that: gputop-tests attach {run.pid}"
    for sight in snapshot.sights:
        lines += ["", *_paragraph(sight)]
    if snapshot.warnings:
        lines += ["", *(f"warning: {one_line(each, 2000)}" for each in snapshot.warnings)]
    return "\n".join(lines)


def _paragraph(sight: WorkerSnapshot) -> list[str]:
    status = f"{sight.confidence} {sight.status}" if sight.confidence else sight.status
    where = f" in {sight.test} ({sight.phase})" if sight.test else ""
    title = one_line(f"{sight.worker} (pid {sight.pid}): {status}{where}", 2000)
    if sight.status == "idle":
        return [title]
    body = [one_line(line, 2000) for line in (sight.summary, sight.remedy) if line]
    for heading, lines in (("Who waits for whom", sight.chain if len(sight.chain) > 1 else ()), ("Facts", sight.facts)):
        body += [f"{heading}:", *(f"  {one_line(line, 500)}" for line in lines)] if lines else []
    if sight.stacks:
        body += ["Stacks, innermost first:", *(f"  {line}" for line in stack_text(sight.stacks).splitlines())]
    return [title, *(f"  {line}".rstrip() for line in body)]
