"""Puts a ruling into words. It says what was seen, and no more."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from itertools import islice

from gputop_tests.diagnosis import causes, native_places
from gputop_tests.diagnosis.case import Case, Finding, Grade, Level
from gputop_tests.diagnosis.gpu import GpuActivity, activity, describe
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.progress.effort import Effort
from gputop_tests.diagnosis.progress.meter import MAX_WINDOW_S
from gputop_tests.diagnosis.ranks import collectives, culprits
from gputop_tests.diagnosis.roles import CHORES, pattern_for
from gputop_tests.diagnosis.rules import Ruling
from gputop_tests.diagnosis.situation import Situation
from gputop_tests.diagnosis.waits import Step
from gputop_tests.diagnosis.words import clue_phrases, jobs, remedies, telling
from gputop_tests.diagnosis.words.phrases import Phrases, wait_name
from gputop_tests.diagnosis.words.telling import Explanation as Explanation
from gputop_tests.model.clues import Death, Victim
from gputop_tests.model.events import Telling
from gputop_tests.model.processes import Call, Thing, Thread
from gputop_tests.model.text import brief_location, duration, one_line, plural, shorten

_STATES = {
    Kind.DEBUGGER: "is stopped in a debugger",
    Kind.SUSPENDED: "is suspended",
    Kind.OUTPUT_BLOCKED: "is held up because nothing is reading the run's output",
}
# A headline starts with the name of the wait, apart from these kinds'.
_LABELS = {
    Kind.DEADLOCK: "deadlock",
    Kind.FULL_PIPE: "full pipe",
    Kind.SYNC_GPU_IDLE: "device wait",
    Kind.COLLECTIVE_MISMATCH: "ranks in different collectives",
    Kind.SPIN: "spinning",
    Kind.POLL_LOOP: "polling",
    Kind.RETRY_LOOP: "retrying",
    Kind.REMOTE_WAIT: "wait on another machine",
}
_POLLING = (Kind.POLL_LOOP, Kind.RETRY_LOOP)
_LOCKS = (Thing.MUTEX, Thing.FILE_LOCK)


def explain(case: Case, finding: Finding) -> Explanation:
    if case.pid not in case.scene.processes:
        return Explanation()
    seen = Situation(case)
    case, chain, kind = seen.case, seen.chain, finding.kind
    ruling = Ruling(finding.ruled, case.scene.threads[finding.about])
    say, briefly = Phrases(case, seen.graph), Phrases(case, seen.graph, brief_location)
    is_stuck = finding.level in (Level.HANG, Level.SUSPECT)
    leads_elsewhere = any(step.awaited for step in chain.steps)
    deaths = [] if finding.certain and chain.is_cycle else clue_phrases.telling_deaths(case, leads_elsewhere, kind)
    fork = causes.fork_from_threads(seen) if is_stuck else None
    ranks = collectives.ranks_inside(case) if is_stuck else []
    culprit = culprits.find(ranks) if any(each.call for each in ranks) else None
    blame = f"{jobs.blame(culprit)} " if culprit else ""

    def asides(say: Phrases) -> str:
        phrases = [
            *_coroutines(say),
            *(clue_phrases.death(each, say.where) for each in deaths),
            *_asides(seen, finding, ruling.about, say, are_placed=bool(culprit)),
            *(_native_asides(seen, ruling.about, say) if is_stuck else []),
            *([_fork(fork, say)] if fork else []),
            *(_children(seen, finding, deaths, say) if is_stuck and not (fork or culprit) else []),
            *clue_phrases.other_tasks(case, say.awaiting, say.where),
        ]
        is_placed = ruling.about is chain.end or any(say.who(ruling.about) in each for each in phrases)
        phrases += _obstacle(seen, finding, ruling, say, is_placed)
        return " ".join(map(_sentence, phrases))

    brief = f"{blame}{briefly.brief_subject(seen.lead)} {_wait(seen, kind, ruling, briefly)}.", asides(briefly)
    if culprit or any(_names_a_holder(step) for step in chain.steps):
        # The cause has been named, so nothing may be put before it.
        brief = " ".join(brief).strip(), ""
    may_harden = finding.level is Level.SUSPECT and finding.grade is Grade.STIRRING
    told = Telling(
        label=_LABELS.get(kind) or wait_name(finding.wait),
        story=_cut(f"{blame}{say.subject(seen.lead)} {_wait(seen, kind, ruling, say)}. {asides(say)}"),
        outlook=f"It becomes a hang after {duration(case.patience_s)} without progress." if may_harden else "",
        readings=_readings(case, kind),
        brief_wait=_cut(brief[0]),
        brief_causes=_cut(brief[1]),
        grounds=(*_grounds(seen, finding, say), *(f"{describe(use)}." for use in case.gpus)),
    )
    standstill = telling.standstill(told, case.quiet_s, finding.level is Level.HANG)
    return Explanation(
        summary=f"{told.story} {standstill}" if is_stuck else told.story,
        headline=telling.headline(told, case.quiet_s),
        facts=(*map(_sentence, clue_phrases.other_deaths(case, deaths)), *told.grounds),
        chain=(*_links(seen, kind, ruling, say), *(f"beside {each}" for each in told.readings if kind.is_gpu)),
        remedy=_remedy_for_cause(seen, finding, say, fork) or _remedy(seen, finding, ruling, deaths),
        telling=told,
    )


def _cut(sentences: str) -> str:
    return one_line(sentences.strip(), 1400)


def _names_a_holder(step: Step) -> bool:
    return step.for_gil or (step.awaited is not None and step.awaited.thing in _LOCKS)


def _wait(seen: Situation, kind: Kind, ruling: Ruling, say: Phrases) -> str:
    """What the test does, following the chain of waits to its end."""
    if kind in _STATES:
        return _STATES[kind]
    if kind is Kind.COLLECTIVE_MISMATCH:
        return f"waits for ranks that are in different calls: {_different_calls(seen.case)}"
    end = [] if seen.chain.is_cycle else [_state(seen, kind, ruling.about, seen.chain.end, say)]
    steps = [say.within(step.waiter, say.step(step)) for step in seen.chain.steps]
    # A script sleeps in a child, but the loop is its own.
    is_nap = kind in _POLLING and len(steps) > 1 and seen.case.scene.processes[seen.chain.end.pid].name == "sleep"
    return ", which ".join([*(steps[:-1] if is_nap else steps), *end])


def _state(seen: Situation, kind: Kind, about: Thread, thread: Thread, say: Phrases) -> str:
    polling = kind in _POLLING and thread is about
    return say.within(thread, say.spin(thread) if seen.spins(thread) else say.state(thread, polling))


def _different_calls(case: Case) -> str:
    return jobs.different_calls(collectives.differ(causes.family_stacks(case)))


def _readings(case: Case, kind: Kind) -> tuple[str, ...]:
    uses = list(case.gpus)
    if kind.is_gpu_load:
        restless = [use for use in uses if activity(use) is not GpuActivity.IDLE]
        uses = restless or list(filter(None, [case.restless_gpu]))
    more = [f"and {len(uses) - 2} more GPUs"] if len(uses) > 2 else []
    return (*(one_line(describe(use)) for use in uses[:2]), *more)


def _sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def _coroutines(say: Phrases) -> list[str]:
    line = say.awaiting[0].own_frame if say.awaiting else None
    phrases = [f'its coroutine stands at "{shorten(line.source, 80)}"'] if line and line.source else []
    if awaited := say.awaiting[1 if line else 0 :][:3]:
        phrases.append(f"it awaits {', which awaits '.join(clue_phrases.task(each, say.where) for each in awaited)}")
    return phrases


def _fork(fork: causes.Fork, say: Phrases) -> str:
    first, more = say.who(fork.left_behind[0], brief=True), len(fork.left_behind) - 1
    threads = f"{first} and {more} more" if more else first
    return f"{say.who(fork.child, brief=True)} was forked while its parent had {threads}, and a fork copies no threads"


def _asides(seen: Situation, finding: Finding, about: Thread, say: Phrases, are_placed: bool) -> list[str]:
    case, chain, kind = seen.case, seen.chain, finding.kind
    told = {chain.end.tid, *(step.waiter.tid for step in chain.steps)}

    def of(threads: Iterable[Thread], most: int = 1) -> list[str]:
        untold = islice((each for each in threads if each.tid not in told), most)
        return [
            f"{say.who(each, are_placed and each.tid == each.pid)} {_state(seen, kind, about, each, say)}"
            for each in untold
        ]

    asides = of([about]) if finding.grade is not Grade.STIRRING else []
    asides += of(each for each in seen.family if each.wait.call is Call.DEVICE)
    if kind is Kind.LOCK_ORDER:
        takers = causes.lock_takers(seen)
        others = [f"{say.who(each)} is blocked on a lock too" for each in takers if each.tid not in told]
        asides += others[:3] or [f"{len(takers)} of these threads are blocked taking a lock"]
    elif kind is Kind.EXIT_THREAD:
        asides += ["the interpreter is waiting for its threads to end", *of(chain.awaited, most=3)]
    elif kind is Kind.IDLE_POOL:
        asides.append("none of the pool's workers is running a task")
    elif kind is Kind.RETRY_LOOP:
        asides.append(f'its output only repeats: "{one_line(case.repeated_line or "", 300)}"')
    elif kind is Kind.BUSY_PEER:
        asides.append("a process that another of its threads waits for is working")
    elif ranks := _different_calls(case):
        asides += [f"the ranks differ: {ranks}"] * (kind is not Kind.COLLECTIVE_MISMATCH)
    elif finding.level in (Level.HANG, Level.SUSPECT) and not finding.certain:
        # Mention a child in the user's code, such as a pool's task or a rank, although no wait leads to it.
        children = (each for each in seen.threads if each.pid in case.family and each.pid != case.pid)
        in_own_code = (each for each in children if seen.graph.in_own_code(each) and each.wait.call is not Call.DEVICE)
        asides += of(sorted(in_own_code, key=lambda each: bool(collectives.waited_in(case, each.tid))))
    if kind in _POLLING and about is seen.lead and not case.clues.retry:
        guesses = [f"{each.name} (open in pid {each.pids[0]})" for each in case.scene.lock_files[:2]]
        asides += [f"it may be waiting for {' or '.join(guesses)}"] * bool(guesses)
    return list(dict.fromkeys(asides))


def _children(seen: Situation, finding: Finding, deaths: list[Death], say: Phrases) -> list[str]:
    """Which earlier test started a child that this one waits for, and the last line that a child may have printed."""
    case, clues, stack = seen.case, seen.case.clues, seen.graph.stack(seen.lead)
    children = (each.threads[0] for each in case.family_processes if each.pid in clues.starters and each.threads)
    phrases = [f"{say.who(each, brief=True)} was started by {clues.starters[each.pid]}" for each in children][:1]
    in_pool = stack and any(each.file.startswith("multiprocessing/") for each in stack.frames)
    has_child = in_pool or causes.awaited_children(case) or any(each.victim is Victim.CHILD for each in deaths)
    is_explained = finding.certain or finding.kind is Kind.RETRY_LOOP or any(each.error for each in deaths)
    if clues.last_line and has_child and not is_explained:
        phrases.append(f'the last line of output was "{clues.last_line}"')
    return phrases


def _native_asides(seen: Situation, about: Thread, say: Phrases) -> list[str]:
    case, asides = seen.case, []
    exiting = [each for each in (seen.chain.end, about, seen.lead) if native_places.find(case, each).is_exiting]
    if case.all_passed:
        asides.append("all its cases have passed, and it is stuck on the way out")
    elif exiting:
        asides.append(f"{say.who(exiting[0], brief=True)} is exiting, and an exit handler holds it up")
    if queued := sum(each.packets.queued for each in case.family_processes if each.packets):
        still_s = min(case.quiet_s, seen.now_s - case.trail(seen.lead).first_seen_s)
        asides.append(f"its GPU queues hold {plural(queued, 'packet')}, and none has finished for {duration(still_s)}")
    return asides


def _obstacle(seen: Situation, finding: Finding, ruling: Ruling, say: Phrases, is_placed: bool) -> list[str]:
    """Say what might still end the wait, and so keeps it from being called a hang at once."""
    about = ruling.about
    if finding.grade is not Grade.STIRRING:
        return []
    if ruling.kind is Kind.WAKING_THREAD:
        clause = say.stirring(about)
    elif ruling.kind is Kind.ALARM:
        signals = " or ".join(seen.case.scene.processes[about.pid].handled_signals) or "a signal"
        clause = f"may be expecting {signals}"
    elif ruling.kind is Kind.RENEWED_WAIT:
        clause = "is in a short wait that its library keeps renewing"
    elif about is seen.chain.end:
        is_suspect = finding.level is Level.SUSPECT
        return ["a new process might yet end that wait" if is_suspect else "no new process has come to end that wait"]
    else:
        clause = say.state(about)
    outlook = "and that might yet end" if finding.level is Level.SUSPECT else "but in all this time that has not ended"
    return [f"{say.who(about, brief=is_placed)} {clause}, {outlook} the wait"]


def _remedy_for_cause(seen: Situation, finding: Finding, say: Phrases, fork: causes.Fork | None) -> str | None:
    """A remedy drawn from a retry, a fork or a stranded task, which is more specific than the kind's own."""
    case, retry = seen.case, seen.case.clues.retry
    if finding.certain or finding.level not in (Level.HANG, Level.SUSPECT):
        return None
    if retry and (remedy := clue_phrases.retry_remedy(retry, case.scene.threads[retry.tid].pid)):
        return remedy
    if fork or (finding.level is Level.SUSPECT and causes.lost_in_a_fork(seen)):
        gpu_advice = remedies.for_kind(seen, finding.kind) if finding.kind.is_gpu else None
        return " ".join(filter(None, [gpu_advice, remedies.FORK]))
    return clue_phrases.task_remedy(case) if say.awaiting else None


def _remedy(seen: Situation, finding: Finding, ruling: Ruling, deaths: list[Death]) -> str | None:
    about, kind = ruling.about, finding.kind
    own = remedies.for_kind(seen, kind)
    # A pool is also left idle by the death of a thread of its own, of which its kind's advice says nothing.
    yields = not own or (kind is Kind.IDLE_POOL and any(each.victim is Victim.THREAD for each in deaths))
    if yields and (advice := clue_phrases.death_remedy(deaths) or remedies.from_stacks(seen)):
        return advice
    if (
        kind in (Kind.WAKING_THREAD, Kind.OPEN_DOOR)
        and about in seen.chain.background
        and about.pid in seen.case.family
        # A door of the child that the test waits for may be the very thing on which that child waits.
        and not (kind is Kind.OPEN_DOOR and about.pid == seen.chain.end.pid != seen.case.pid)
    ):
        pattern = pattern_for(about, seen.graph.stack(about), seen.case.scene.processes[about.pid].name)
        return pattern and (
            f"If that thread never ends a test's wait, --housekeeping {shlex.quote(pattern)} "
            f"makes this a hang after {duration(seen.case.hang_after_s)}."
        )
    return own


def _links(seen: Situation, kind: Kind, ruling: Ruling, say: Phrases) -> tuple[str, ...]:
    chain = seen.chain
    links = [f"{say.who(step.waiter)} {say.step(step, brief=True)}" for step in chain.steps]
    if chain.is_cycle:
        others = "The chain leads back to itself, but something outside it could still end one of these waits."
        return (*links, "The chain is a cycle." if chain.is_closed else others)
    return (*links, f"{say.who(chain.end)} {_state(seen, kind, ruling.about, chain.end, say)}")


def _grounds(seen: Situation, finding: Finding, say: Phrases) -> list[str]:
    case, lead = seen.case, seen.lead
    family = case.family_processes
    size = f"{plural(len(family), 'process')}, {plural(sum(len(each.threads) for each in family), 'thread')}"
    # A verdict's summary gives the quiet time, and a viewer keeps that one up to date.
    since = "in that time" if finding.level in (Level.HANG, Level.SUSPECT) else f"for {duration(case.quiet_s)}"
    if seen.account.overall is Effort.CHORE and (case.cpu_pct >= 5 or any(map(seen.spins, seen.family))):
        facts = [f"No test or phase boundary, and too little I/O or memory growth to be work, {since} ({size})."]
    elif finding.level is Level.HEALTHY or case.quiet_s < min(case.hang_after_s, MAX_WINDOW_S):
        facts = [f"It uses {case.cpu_pct:.0f}% of a core ({size})."]
    else:
        facts = [f"Under 5% of a core, too little I/O to be work and no test boundary {since} ({size})."]
    if lead.wait.kernel:
        facts.append(
            f"Its thread sleeps{' uninterruptibly' * lead.uninterruptible} in the kernel's {lead.wait.kernel}."
        )
    if len(own := native_places.find(case, seen.chain.end).own) > 1:
        callers = ", called from ".join(shorten(each.function, 80) for each in own[:8])
        facts.append(_sentence(f"{say.who(seen.chain.end, brief=True)} is in {callers}"))
    moving = [each for each in seen.family if case.trail(each).looping and each is not lead and not each.motion]
    for label, known in (("Waking up without working", False), ("Known housekeeping", True)):
        if names := [say.who(each) for each in moving if (seen.graph.role(each) in CHORES) is known][:6]:
            facts.append(f"{label}: {', '.join(names)}.")
    if finding.grade is Grade.FROZEN:
        facts.append(f"No other thread has a timer that is due within {duration(case.patience_s)}.")
    if lead.wait.timed is None and lead.wait.call is not Call.RUNNING:
        facts.append("The system call's arguments cannot be read, so its timeout and its other end are unknown.")
    if not case.gpus:
        facts.append("It is not seen to use a GPU.")
    return facts
