"""Puts a ruling into words. It says what was seen, and no more."""

from __future__ import annotations

import re
from dataclasses import replace

from gputop_tests.diagnosis import causes, collectives
from gputop_tests.diagnosis.case import Case, Finding, Level
from gputop_tests.diagnosis.gpu import describe
from gputop_tests.diagnosis.phrases import Phrases
from gputop_tests.diagnosis.progress import MAX_WINDOW_S
from gputop_tests.diagnosis.waits import Chain, WaitGraph
from gputop_tests.model.processes import Call, Thread
from gputop_tests.model.text import duration, one_line, plural

_LOCK_WORDS = re.compile(r"(?<!b)(?<!c)lock|baton", re.IGNORECASE)
_STATES = {
    "debugger": "is stopped in a debugger",
    "suspended": "is suspended",
    "output-blocked": "is held up because nothing is reading the run's output",
}
_LABELS = {
    "spin": "spinning",
    "poll-loop": "polling",
    "retry-loop": "retrying",
    "deadlock": "deadlock",
    "full-pipe": "full pipe",
    "collective-mismatch": "ranks in different collectives",
    "remote-wait": "wait on another machine",
}


def explain(case: Case, graph: WaitGraph, chain: Chain, finding: Finding, about: Thread) -> Finding:
    """``about`` is the thread that the ruling turns on."""
    say, lead, kind = Phrases(case, graph), chain.awaited[0], finding.kind
    clauses = [say.step(step) for step in chain.steps]
    end_state = say.state(chain.end, polling=kind in ("poll-loop", "retry-loop") and about is chain.end)
    if not chain.is_cycle:
        clauses.append(end_state)
    if kind in _STATES:
        clauses = [_STATES[kind]]
    elif case.spin and about is lead:
        clauses = [say.spin(lead)]
    elif kind == "collective-mismatch":
        clauses = [f"waits for ranks that are in different calls: {collectives.differ(causes.family_stacks(case))}"]
    sentences = [f"{say.subject(lead)} {', which '.join(clauses)}.", *_asides(case, graph, chain, finding, about, say)]

    readings = [case.doubtful_gpu] if case.doubtful_gpu and kind.startswith("gpu-") else list(case.gpus)
    gpus = [describe(use) for use in readings[:2]] + [f"and {len(readings) - 2} more GPUs"] * (len(readings) > 2)
    quiet = duration(case.quiet_s)
    if finding.level in (Level.HANG, Level.SUSPECT):
        seen = "No progress" if finding.level is Level.HANG else "No visible progress"
        sentences.append(f"{', '.join([f'{seen} for {quiet}', *gpus])}.")
    stale_lock = kind in ("poll-loop", "retry-loop") and _mentions_lock(graph, about)
    places = [stack.own_frame for thread in (lead, about) if (stack := graph.stack(thread)) and stack.own_frame]
    return replace(
        finding,
        certain=finding.certain and finding.level is Level.HANG,
        summary=one_line(" ".join(sentences), 1500),
        headline=", ".join([f"{'spinning' if case.spin else _LABELS.get(kind, say.label(chain))} for {quiet}", *gpus]),
        wait=say.label(chain).removesuffix(" wait"),
        facts=(*_facts(case, chain, finding, say), *(f"{describe(use)}." for use in case.gpus)),
        chain=(*_links(chain, say, end_state), *(f"beside {each}" for each in gpus if "gpu" in kind)),
        remedy=causes.remedy("stale-lock" if stale_lock else kind, chain),
        place=places[0] if places else None,
    )


def _asides(case: Case, graph: WaitGraph, chain: Chain, finding: Finding, about: Thread, say: Phrases) -> list[str]:
    asides, kind = [], finding.kind
    told = {chain.end.tid, *(step.waiter.tid for step in chain.steps)}
    if case.spin and about is not chain.awaited[0]:
        asides.append(f"{say.who(about)} {say.spin(about)}")
    elif about.tid not in told:
        asides.append(f"{say.who(about)} {say.state(about, polling=kind in ('poll-loop', 'retry-loop'))}")
    if kind == "lock-order":
        takers = causes.lock_takers(case, graph, chain)
        others = [f"{say.who(each)} is blocked on a lock too" for each in takers if each.tid not in told]
        asides += others[:3] or [f"{len(takers)} of these threads are blocked taking a lock"]
    elif kind == "exit-thread":
        asides.append("the interpreter is waiting for its threads to end")
        asides += [f"{say.who(each)} {say.state(each)}" for each in chain.awaited[1:4] if each.tid not in told]
    elif kind == "idle-pool":
        asides.append("none of the pool's workers is running a task")
    elif kind == "retry-loop":
        asides.append(f'its output only repeats: "{one_line(case.repeated_line or "", 300)}"')
    elif kind == "alarm":
        asides.append(f"{say.who(about, brief=True)} may have set an alarm that will end the wait")
    elif kind == "busy-peer":
        asides.append("a process that another of its threads waits for is working")
    elif ranks := collectives.differ(causes.family_stacks(case)):
        asides += [f"the ranks differ: {ranks}"] * (kind != "collective-mismatch")
    elif finding.level is Level.HANG and not finding.certain:
        # A pool's task or another rank, to which no wait could be followed.
        descendants = case.family - {case.pid}
        children = (each for each in (*chain.awaited, *chain.background) if each.pid in descendants)
        stuck = [each for each in children if each.tid not in told and graph.in_own_code(each)]
        asides += [f"{say.who(each)} {say.state(each)}" for each in stuck[:1]]
    return [f"{aside[0].upper()}{aside[1:]}." for aside in asides]


def _links(chain: Chain, say: Phrases, end_state: str) -> tuple[str, ...]:
    links = [f"{say.who(step.waiter)} {say.step(step, brief=True)}" for step in chain.steps]
    if chain.is_cycle:
        return (*links, "The chain is a cycle.")
    return (*links, f"{say.who(chain.end)} {end_state}")


def _facts(case: Case, chain: Chain, finding: Finding, say: Phrases) -> list[str]:
    lead = chain.awaited[0]
    family = [process for pid, process in case.scene.processes.items() if pid in case.family]
    size = f"{plural(len(family), 'process')}, {plural(sum(len(each.threads) for each in family), 'thread')}"
    if case.spin:
        facts = [f"No test or phase boundary, data moved or memory growth for {duration(case.quiet_s)} ({size})."]
    elif finding.level is Level.HEALTHY or case.quiet_s < min(case.hang_after_s, MAX_WINDOW_S):
        facts = [f"It uses {case.cpu_pct:.0f}% of a core ({size})."]
    else:
        facts = [f"Under 5% of a core, no data moved and no test boundary for {duration(case.quiet_s)} ({size})."]
    if lead.wait.kernel:
        facts.append(
            f"Its thread sleeps{' uninterruptibly' * lead.uninterruptible} in the kernel's {lead.wait.kernel}."
        )
    ticking = [each for each in chain.background if case.history.trails[each.tid].looping]
    if ticking and not case.spin:
        facts.append(f"Waking up without working: {', '.join(say.who(each) for each in ticking[:5])}.")
    if finding.level is Level.HANG and not finding.certain:
        facts.append(f"No thread has a timer that is new and due within {duration(case.timer_horizon_s)}.")
    if lead.wait.timed is None and lead.wait.call is not Call.RUNNING:
        facts.append("The system call's arguments cannot be read, so its timeout and its other end are unknown.")
    if not case.gpus:
        facts.append("It is not seen to use a GPU.")
    return facts


def _mentions_lock(graph: WaitGraph, thread: Thread) -> bool:
    stack = graph.stack(thread)
    if stack is None:
        return False
    return bool(
        _LOCK_WORDS.search(" ".join([stack.loop, *(frame.file for frame in stack.frames[:2] if not frame.own)]))
    )
