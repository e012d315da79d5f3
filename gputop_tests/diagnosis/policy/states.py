"""A worker's states, from working to gone. ``step`` gives the next state, and what the engine must do.

An *incident* lasts from the first look that finds a worker stuck until it makes progress or is ended.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gputop_tests.diagnosis.case import Level
from gputop_tests.diagnosis.policy.limits import Limits

# A scene is not taken in one instant, so a verdict needs two looks in a row that agree, or one that finds no change.
CONFIRM_AFTER_S = 0.15
# A test may have woken during a look that took longer than this, so only the patience ends it on such a look.
_FRESH_S = 5.0


class Stage(Enum):
    WORKING = auto()
    # One look has found it stuck, and the next must agree.
    CONFIRMING = auto()
    # Evidence is being gathered, for a verdict or for its end.
    GATHERING = auto()
    HOOKING = auto()
    # It has a verdict, and the evidence is complete.
    STUCK = auto()
    ENDING = auto()
    GONE = auto()


class Reason(str, Enum):
    """Why a test is ended. The values are stored."""

    HANG = "hang"
    SUSPECT = "suspect"
    BUDGET = "test-timeout"
    DEADLINE = "deadline"
    USER = "user"


class State(NamedTuple):
    stage: Stage = Stage.WORKING
    # What the last look found, if it found the worker stuck.
    seen: Level | None = None
    # The open verdict, and the one whose evidence is being gathered.
    verdict: Level | None = None
    raising: Level | None = None
    # The end for which evidence is being gathered, or has been, and the test that it is meant for.
    reason: Reason | None = None
    test: Hashable = None
    has_hooked: bool = False
    # The test that we are not allowed to end.
    refused: Hashable = None
    # Background work carries this number, so that the results of an earlier incident are ignored.
    ticket: int = 0

    @property
    def is_confirmed(self) -> bool:
        return self.seen is not None and self.stage is not Stage.CONFIRMING

    @property
    def takes_looks(self) -> bool:
        return self.stage in (Stage.WORKING, Stage.CONFIRMING, Stage.STUCK)


class Facts(NamedTuple):
    """How things stand with a worker at the moment of a step."""

    limits: Limits
    # Any value that changes when the worker goes on to another test.
    test: Hashable
    quiet_s: float
    in_test_s: float = 0.0
    # It has something to do and is not exempt, so it can get a verdict.
    is_judged: bool = True
    # Its process has gone, without a boundary since the last step.
    is_gone: bool = False
    # It is being ended, perhaps along with another worker.
    is_ending: bool = False
    # It waits for a worker that is being ended, or another rank of its job is about to be.
    defers: bool = False
    gpus_are_idle: bool = True
    has_hook: bool = False
    # Its test has been ended, and it tears down its session to make way for a new process.
    is_retiring: bool = False


# News


@dataclass(frozen=True, slots=True)
class Ticked:
    is_look_due: bool = False


@dataclass(frozen=True, slots=True)
class Looked:
    # None unless the look found the worker stuck.
    level: Level | None
    # The verdict that this worker is to carry. For a rank it is the whole job's, or None if another rank carries it.
    ruling: Level | None
    # The quiet time when the look began, and how long the look took if the test's thread has run in the meantime.
    quiet_s: float
    unseen_s: float = 0.0
    # No thread has run since the look before.
    is_unchanged: bool = False


@dataclass(frozen=True, slots=True)
class Gathered:
    ticket: int
    is_complete: bool


@dataclass(frozen=True, slots=True)
class Hooked:
    ticket: int


@dataclass(frozen=True, slots=True)
class AskedToEnd:
    pass


@dataclass(frozen=True, slots=True)
class Refused:
    pass


@dataclass(frozen=True, slots=True)
class Resumed:
    """The worker lives on: its test was interrupted and tears down, or moved on before it could be ended."""

    is_spared: bool


News = Ticked | Looked | Gathered | Hooked | AskedToEnd | Refused | Resumed


# Actions


@dataclass(frozen=True, slots=True)
class Look:
    after_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Gather:
    ticket: int
    purpose: Level | Reason


@dataclass(frozen=True, slots=True)
class Announce:
    """Give the verdict, in place of any that is open."""


@dataclass(frozen=True, slots=True)
class Record:
    """Save the evidence and say so, with no new verdict."""


@dataclass(frozen=True, slots=True)
class RunHook:
    ticket: int


@dataclass(frozen=True, slots=True)
class Clear:
    pass


@dataclass(frozen=True, slots=True)
class End:
    reason: Reason


@dataclass(frozen=True, slots=True)
class Dismiss:
    """Kill a retiring worker. That is the last step of an ending that has been reported, and no new incident."""


Action = Look | Gather | Announce | Record | RunHook | Clear | End | Dismiss
Step = tuple[State, tuple[Action, ...]]
# These end a test whatever it is doing.
_REGARDLESS = (Reason.BUDGET, Reason.USER)


def step(state: State, news: News, facts: Facts) -> Step:
    if isinstance(news, Refused):
        stage = Stage.STUCK if state.verdict else Stage.WORKING
        return state._replace(stage=stage, reason=None, refused=facts.test, has_hooked=bool(state.verdict)), ()
    if isinstance(news, Resumed):
        return State(ticket=state.ticket + 1), (Clear(),) if news.is_spared and state.verdict else ()
    if facts.is_gone:
        return state._replace(stage=Stage.GONE), ()
    if facts.is_ending or state.stage is Stage.ENDING:
        return state._replace(stage=Stage.ENDING), ()
    state, withdrawals = _withdraw(state, facts)
    match news:
        case Ticked():
            state, actions = _ticked(state, news, facts)
        case Looked() if state.takes_looks:
            state, actions = _looked(state, news, facts)
        case Gathered(state.ticket) if state.stage is Stage.GATHERING:
            state, actions = _gathered(state, news, facts)
        case Hooked(state.ticket) if state.stage is Stage.HOOKING:
            state, actions = _prepared(state, facts)
        case AskedToEnd() if state.reason not in _REGARDLESS:
            state, actions = _asked(state, facts)
        case _:
            actions = ()
    return state, (*withdrawals, *actions)


def _is_quiet(facts: Facts) -> bool:
    return facts.is_judged and facts.quiet_s >= facts.limits.hang_after_s


def _withdraw(state: State, facts: Facts) -> Step:
    """Progress ends an incident. A test that has been asked to end, or is past its budget, must finish to be spared."""
    clear = (Clear(),) if state.verdict else ()
    if state.reason in _REGARDLESS and state.test == facts.test:
        return (state, ()) if _is_quiet(facts) else (state._replace(verdict=None), clear)
    if state.reason in _REGARDLESS or ((state.seen or state.verdict) is not None and not _is_quiet(facts)):
        return State(refused=state.refused, ticket=state.ticket + 1), clear
    return state, ()


def _ticked(state: State, news: Ticked, facts: Facts) -> Step:
    budget_s = facts.limits.budget_s
    is_over_budget = budget_s is not None and facts.in_test_s >= budget_s
    if is_over_budget and state.takes_looks and state.refused != facts.test and not facts.defers:
        return _gather(state, Reason.BUDGET, facts)
    return state, (Look(),) if news.is_look_due and facts.is_judged and state.takes_looks else ()


def _looked(state: State, news: Looked, facts: Facts) -> Step:
    state = state._replace(seen=news.level) if news.is_unchanged and not news.unseen_s else state
    settled = state._replace(stage=Stage.STUCK if state.verdict else Stage.WORKING)
    if news.level is None or not _is_quiet(facts):
        return settled._replace(seen=None), ()
    if news.level is not state.seen:
        return state._replace(stage=Stage.CONFIRMING, seen=news.level), (Look(CONFIRM_AFTER_S),)
    if facts.is_retiring and (news.level is Level.HANG or news.quiet_s >= facts.limits.patience_s):
        return state._replace(stage=Stage.ENDING), (Dismiss(),)
    # A look that sees less does not turn a hang back into a suspect. The hang is only not acted on.
    if news.ruling and state.verdict not in (news.ruling, Level.HANG):
        return _gather(state, news.ruling, facts)
    # The look's own quiet time counts: one that began before the patience was up cannot say what the suspect is now.
    if (
        not (news.ruling and facts.limits.ends(news.ruling, news.quiet_s))
        or facts.defers
        or state.refused == facts.test
    ):
        return settled, ()
    if news.unseen_s > _FRESH_S and news.quiet_s < facts.limits.patience_s:
        return settled, ()
    if news.ruling is Level.HANG:
        return _end(state, Reason.USER if facts.limits.cancelled else Reason.HANG)
    # A suspect's evidence is old by now, and was gathered with the care due to a test that may be healthy.
    return _end(state, Reason.SUSPECT) if state.reason else _gather(state, Reason.SUSPECT, facts)


def _asked(state: State, facts: Facts) -> Step:
    # Beside a busy GPU, new evidence can name the kernel that is running.
    is_ready = state.stage is Stage.STUCK and facts.gpus_are_idle
    return _end(state, Reason.USER) if is_ready else _gather(state, Reason.USER, facts)


def _gather(state: State, purpose: Level | Reason, facts: Facts) -> Step:
    raising, reason = (purpose, None) if isinstance(purpose, Level) else (None, purpose)
    ticket = state.ticket + 1
    state = state._replace(stage=Stage.GATHERING, raising=raising, reason=reason, test=facts.test, ticket=ticket)
    return state, (Gather(ticket, purpose),)


def _gathered(state: State, news: Gathered, facts: Facts) -> Step:
    """A verdict is given on whatever evidence there is after a moment. Anything else waits for all of it."""
    told: tuple[Action, ...] = (Announce(),) if state.raising else (Record(),) if news.is_complete else ()
    state = state._replace(verdict=state.raising or state.verdict, raising=None)
    if not news.is_complete:
        return state, told
    # Most suspects recover, so a suspect's hook runs only before its end.
    is_hooked = state.reason in (Reason.SUSPECT, Reason.BUDGET) if state.reason else state.verdict is Level.HANG
    if is_hooked and facts.has_hook and not state.has_hooked:
        return state._replace(stage=Stage.HOOKING, has_hooked=True), (*told, RunHook(state.ticket))
    state, actions = _prepared(state, facts)
    return state, (*told, *actions)


def _prepared(state: State, facts: Facts) -> Step:
    """The evidence and the hook have taken time, so a test is ended for being stuck only after one more look."""
    if state.reason in _REGARDLESS:
        return _end(state, state.reason)
    is_due = state.verdict is not None and facts.limits.ends(state.verdict, facts.quiet_s)
    return state._replace(stage=Stage.STUCK), (Look(),) if is_due else ()


def _end(state: State, reason: Reason) -> Step:
    return state._replace(stage=Stage.ENDING), (End(reason),)
