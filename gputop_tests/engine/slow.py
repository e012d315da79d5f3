"""Follows the tests that run for long, and tells of each that works on and on."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from gputop_tests.diagnosis.policy.limits import is_slow
from gputop_tests.diagnosis.words import slow as words
from gputop_tests.diagnosis.words.telling import Explanation
from gputop_tests.engine.dossiers import Dossier, Dossiers
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import duration


@dataclass
class _Course:
    """How one test has spent its time."""

    test: ev.TestStart
    # The functions of the user's in which that thread's stack was sampled.
    samples: Counter[str] = field(default_factory=Counter)
    stacks: object = None
    is_told: bool = False


class SlowTests:
    def __init__(self, run: Run, dossiers: Dossiers) -> None:
        self._run = run
        self._dossiers = dossiers
        self._courses: dict[Watch, _Course] = {}

    def tick(self, now: float) -> None:
        known, self._courses = self._courses, {}
        for watch in self._run.watches.values():
            if test := watch.tests.running:
                course = known.get(watch)
                course = course if course and course.test is test else _Course(test)
                self._courses[watch] = course
                if watch.readings.judged:
                    self._follow(watch, course, now)

    def reason(self, watch: Watch, now: float) -> str:
        """Why the worker counts as working, from what has been read already."""
        case, stacks = watch.seen.case, watch.seen.stacks
        if case and (process := case.scene.processes.get(case.pid)) and not process.stacks:
            # A look that finds plain work reads no stacks, and only those name Python's threads.
            processes = {**case.scene.processes, case.pid: replace(process, stacks=stacks)}
            case = replace(case, scene=replace(case.scene, processes=processes))
        return words.reason(case, watch.progress, now, self._blocked_s(watch, now))

    def _follow(self, watch: Watch, course: _Course, now: float) -> None:
        seen, tests = watch.seen, watch.tests
        tests.longest_quiet_s = max(tests.longest_quiet_s, watch.quiet_s(now))
        if seen.stacks is not course.stacks and seen.stacks_test is course.test:
            course.stacks, places = seen.stacks, (each.own_frame for each in seen.stacks if each.tid == watch.lead_tid)
            course.samples.update(place.function for place in places if place)
        in_test_s = watch.in_test_s(now)
        if not (course.is_told or watch.verdict) and is_slow(
            watch.limits, in_test_s, watch.quiet_s(now), tests.past.longest_pass_s
        ):
            course.is_told, tell = True, partial(self._tell, course, self._blocked_s(watch, now))
            self._dossiers.dump(watch, "slow", "a slow test", instead=tell)

    def _blocked_s(self, watch: Watch, now: float) -> float:
        # A worker that is new in this tick has had no pulse yet.
        blocked_s = min(now - watch.readings.pulsed_at, watch.in_test_s(now))
        return blocked_s if blocked_s >= watch.limits.hang_after_s / 2 else 0.0

    def _tell(self, course: _Course, blocked_s: float, dossier: Dossier) -> None:
        run, watch, case, usual_s = self._run, dossier.watch, dossier.case, course.test.usual_s
        if watch.tests.running is not course.test:
            return
        running_s, usually = watch.in_test_s(run.now()), f", and usually takes {duration(usual_s)}" if usual_s else ""
        sentences = [
            f"It has run for {duration(running_s)}{usually}.",
            words.reason(case, watch.progress, run.now(), blocked_s),
        ]
        if case and case.tid in case.scene.threads:
            commands = {
                pid: run.journal.secrets.mask_command(run.table.command(pid), run.target.cwd) for pid in case.family
            }
            sentences.append(words.whereabouts(case, dossier.evidence.groups, course.samples, commands))
        dossier.evidence = replace(dossier.evidence, told=Explanation(" ".join(sentences).strip()))
        fields = self._dossiers.saved(dossier)
        del fields["facts"], fields["chain"]
        run.journal.emit(ev.Slow(running_s=round(running_s, 1), usual_s=usual_s, **fields))
