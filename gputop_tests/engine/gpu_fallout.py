"""Follows what an ended test leaves on its GPUs, and answers the probe's questions about them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy import gpu_fallout as policy
from gputop_tests.diagnosis.policy.gpu_fallout import Aftermath, Share
from gputop_tests.diagnosis.words import gpu_fallout as words
from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.incidents import Hook
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.sampler import Sampler
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import NOT_RESPONDING, Gpu
from gputop_tests.model.state import RunState
from gputop_tests.recording import layout

# A fresh reading holds a test up for seconds, so only a run's first out-of-memory failures wait for one.
_FRESH_ANSWERS = 10


@dataclass
class _Footprint:
    """The GPUs on which a worker was last seen, by index."""

    watch: Watch
    shares: dict[int, Share]
    # When its last test came to a bad end, and when the last of its processes was seen to be dying.
    ended_at: float | None = None
    dying_at: float = 0.0
    # Its test is being ended, so the shares must stay as they were until the next one begins.
    is_frozen: bool = False


class GpuFallout:
    """It is a sink, to hear of kills, crashes and results. Workers are known by name, which outlasts a process."""

    def __init__(self, run: Run, sampler: Sampler, endings: Endings, hook: Hook | None) -> None:
        self._run = run
        self._sampler = sampler
        self._endings = endings
        self._hook = hook
        self._gpus = run.sources.gpus
        self._has_kill_option = run.settings._replace(deadline=None).ends_tests and not run.settings.readonly
        self._footprints: dict[str, _Footprint] = {}
        self._faulty_since: dict[int, float] = {}
        self._dead: set[int] = set()
        # The silent GPUs on which a test has passed. Each is given one more try after a bad test.
        self._working: set[int] = set()
        # Each worker's open question and when it was first heard, and the number of the last that was answered.
        self._questions: dict[Watch, tuple[dict[str, Any], float]] = {}
        self._answered: dict[Watch, object] = {}
        self._fresh_answers_left = _FRESH_ANSWERS
        # By worker and test, the call in which it was found stuck.
        self._calls: dict[tuple[str, str | None], str | None] = {}
        # By worker: the device call in which its last tests hung, and those tests.
        self._streaks: dict[str, tuple[str, list[str]]] = {}
        self._collected: dict[str, None] = {}
        self._begun: set[str] = set()
        # Why the run was stopped, once it has been.
        self.stop: ev.Notice | None = None
        run.journal.sinks.append(self)

    @property
    def is_waiting(self) -> bool:
        """Whether something waits for the GPUs' next readings."""
        return bool(self._questions) or any(each.ended_at is not None for each in self._footprints.values())

    def handle(self, event: ev.Event, state: RunState) -> None:
        if isinstance(event, ev.TestStart) and self._gpus.gpus:
            self._begun.add(event.test)
            if (footprint := self._footprints.get(event.worker)) and footprint.is_frozen:
                footprint.is_frozen = False
                self._working -= footprint.shares.keys()
        elif isinstance(event, ev.Ending) and event.worker in self._footprints:
            self._footprints[event.worker].is_frozen = True
        elif isinstance(event, ev.TestEnd) and event.outcome == "passed":
            self._note_pass(event)
        elif isinstance(event, ev.TestEnd) and event.outcome in ev.FAILING:
            # Silent sensors are no reason to take an ordinary failure for the GPU's doing.
            if any(gpu.fault not in (None, NOT_RESPONDING) for gpu in self._gpus_of(event.worker)):
                self._follow(event.worker)
        elif isinstance(event, ev.Kill | ev.Crash) and not self._endings.closing:
            self._follow(event.worker)
            self._count_hang(event.worker, event.test)
        elif isinstance(event, ev.Verdict | ev.Dump):
            self._note_call(event)

    def close(self) -> None:
        pass

    def tick(self, now: float) -> None:
        """Note where each worker is, while it still lives."""
        self._note_faults(now)
        unclaimed: dict[int, int | None] = {}
        for watch in self._run.watches.values():
            known = self._footprints.get(watch.name)
            is_kept = watch.gone_at or watch.ending or (known and (known.is_frozen or known.ended_at))
            uses = policy.own_uses(watch.readings.gpus, known.shares if known else (), self._gpus.gpus)
            if uses and not is_kept:
                for index in {use.gpu.index for use in uses} - unclaimed.keys():
                    unclaimed[index] = self._gpus.unclaimed_bytes(index, alive=self._run.table.parents)
                shares = {use.gpu.index: Share(unclaimed[use.gpu.index], use.host_pids) for use in uses}
                self._footprints[watch.name] = _Footprint(watch, shares)
            watch.readings.gpu_is_dead = any(use.gpu.index in self._dead for use in uses)

    def step(self, now: float) -> None:
        for watch in list(self._run.watches.values()):
            self._hear(watch, now)
        if not self.is_waiting:
            return
        self._sampler.read_gpus()
        self._note_faults(now)
        for name, footprint in self._footprints.items():
            if footprint.ended_at is not None:
                self._settle(name, footprint, now, now - footprint.ended_at)
        for watch, (question, heard_at) in list(self._questions.items()):
            answer = self._answer(watch, question, now - heard_at) if watch.gone_at is None else {}
            if answer is not None:
                del self._questions[watch]
            if answer is not None and watch.gone_at is None:
                self._answered[watch] = question["number"]
                watch.runner.answer(watch.info, {**answer, "number": question["number"]})

    def finish(self) -> None:
        """Once the run's processes have gone, which a reset of the card needs. The hook may block."""
        journal = self._run.journal
        self._sampler.holders.tell_of_leftovers()
        if not self.stop:
            return
        # The list of tests is a process's last message, and may have come with its exit.
        for watch in (*self._answered, *(each.watch for each in self._footprints.values())):
            self._collected.update(dict.fromkeys(test for news in watch.info.gpu_news for test in _tests_in(news)))
        left = [test for test in self._collected if test not in self._begun]
        if count := len(left) or max(0, (journal.state.total_tests or 0) - len(self._begun)):
            file = journal.recorder.save(layout.NOT_RUN, "".join(f"{test}\n" for test in left)) if left else None
            journal.warn("not-run", words.not_run(count, left, file and f"{journal.recorder.folder}/{file}"))
        if self._hook:
            journal.serve(0)
            journal.recorder.save(journal.recorder.evidence_name("gpu", "hook"), self._hook(self.stop))

    def _gpus_of(self, worker: str) -> list[Gpu]:
        footprint = self._footprints.get(worker)
        return [gpu for gpu in self._gpus.gpus if gpu.index in footprint.shares] if footprint else []

    def _note_faults(self, now: float) -> None:
        self._working &= {gpu.index for gpu in self._gpus.gpus if gpu.fault == NOT_RESPONDING}
        faulty, hang_after_s = [gpu for gpu in self._gpus.gpus if gpu.fault], self._run.settings.hang_after
        self._faulty_since = since = {gpu.index: self._faulty_since.get(gpu.index, now) for gpu in faulty}
        self._dead = {gpu.index for gpu in faulty if policy.is_dead(gpu, now - since[gpu.index], hang_after_s)}
        self._dead -= self._working

    def _follow(self, worker: str) -> None:
        if (footprint := self._footprints.get(worker)) and footprint.ended_at is None:
            footprint.ended_at = footprint.dying_at = self._run.now()
            footprint.is_frozen = True

    def _settle(self, name: str, footprint: _Footprint, now: float, waited_s: float) -> None:
        run, gpus, owed = self._run, [gpu for gpu in self._gpus_of(name) if gpu.index not in self._working], {}
        if any(pid in run.dying and pid in run.table.parents for pid in footprint.watch.family):
            footprint.dying_at = now
        is_gone = footprint.watch.family.isdisjoint(run.table.parents)
        for gpu in gpus:
            share = footprint.shares[gpu.index]
            unclaimed = self._gpus.unclaimed_bytes(gpu.index, share.host_pids if is_gone else ())
            owed[gpu.index] = policy.owed_bytes(share, gpu, unclaimed)
        calm_s = now - footprint.dying_at
        is_fresh = all(max(self._gpus.fresh_after_s, self._gpus.silent_s(gpu.index)) < calm_s for gpu in gpus)
        outcome = policy.aftermath(gpus, self._dead, any(owed.values()), is_fresh, waited_s)
        if outcome is not Aftermath.WAIT:
            footprint.ended_at = None
        if outcome is Aftermath.DEAD:
            self._give_up_on(name, footprint.watch)
        for index in filter(owed.get, owed) if outcome is Aftermath.NOT_RETURNED else ():
            run.journal.warn("vram-not-returned", words.not_returned(name, index, owed[index], waited_s), name)
            footprint.shares[index] = Share(None)

    def _others_for(self, name: str, watch: Watch) -> list[str]:
        """The workers that can run this one's tests. Under a coordinator, one that is being replaced counts too."""
        watches = self._run.watches.values()
        names = {each.name for each in watches if not each.info.coordinator and not (watch.job and each.job)}
        names |= self._footprints.keys() if any(each.info.coordinator for each in watches) else set()
        workers = {each: [gpu.index for gpu in self._gpus_of(each)] for each in sorted(names - {name})}
        return policy.can_take_over(workers, self._gpus.gpus)

    def _give_up_on(self, name: str, watch: Watch) -> None:
        run, dead = self._run, tuple(gpu for gpu in self._gpus_of(name) if gpu.index in self._dead)
        if not self._has_kill_option or self._others_for(name, watch):
            summary = f"{words.faults(dead)} after {name}'s test has ended. It may need a reset."
            run.journal.warn_once("gpu-fault-after-kill", summary, name, name)
        elif not self.stop:
            self.stop = ev.Notice(kind="gpu-dead", summary=words.stopped(dead, name), worker=name, gpus=dead)
            run.journal.emit(self.stop)
            self._endings.wind_down(watch.runner, f"gputop-tests stopped the run: {words.faults(dead)}")

    def _note_call(self, event: ev.Verdict | ev.Dump) -> None:
        """A dump may bring native stacks after the verdict."""
        is_known = (event.worker, event.test) in self._calls
        if event.stacks and (event.gpus or Kind(event.kind).is_gpu if isinstance(event, ev.Verdict) else is_known):
            self._calls[event.worker, event.test] = policy.device_call(event.stacks[0].frames)

    def _count_hang(self, worker: str, test: str | None) -> None:
        earlier_call, tests = self._streaks.pop(worker, ("", []))
        if test and (call := self._calls.pop((worker, test), None)):
            tests = [*tests, test] if call == earlier_call else [test]
            self._streaks[worker] = call, tests
            if len(tests) == policy.HANGS_IN_A_ROW:
                self._run.journal.warn("gpu-repeated-hang", words.repeated_hang(worker, call, tests), worker)

    def _note_pass(self, event: ev.TestEnd) -> None:
        """A test that passes on a silent GPU suggests that only its sensors have failed."""
        self._streaks.pop(event.worker, None)
        if self._faulty_since and (watch := self._run.find(event.worker)):
            began_at = self._run.now() - event.duration_s
            silent = (use.gpu.index for use in watch.readings.gpus if use.confirmed and use.gpu.fault == NOT_RESPONDING)
            self._working.update(index for index in silent if self._faulty_since.get(index, began_at) < began_at)

    def _hear(self, watch: Watch, now: float) -> None:
        while watch.info.gpu_news:
            news = watch.info.gpu_news.popleft()
            self._collected.update(dict.fromkeys(_tests_in(news)))
            if watch not in self._questions and news.get("number") not in (None, self._answered.get(watch)):
                self._questions[watch] = news, now
                if news.get("asks") == "gpu":
                    # A retired process leaves no kill or crash behind, and its exit may not have been noticed yet.
                    self._run.table.prune()
                    self._endings.step()
                    self._follow(watch.name)

    def _answer(self, watch: Watch, question: dict[str, Any], waited_s: float) -> dict[str, object] | None:
        """None means not yet."""
        run, name = self._run, watch.name
        if question.get("asks") == "context":
            retires = self._has_kill_option and bool(question["can_retire"])
            about = (str(question["error"]), str(question["test"]), question["previous"] and str(question["previous"]))
            text = words.lost_context(*about, retires, self._has_kill_option)
            run.journal.warn("gpu-context-lost", text, name)
            return {"retire": retires, "text": text}
        if question.get("asks") == "holders":
            if self._gpus.gpus and self._fresh_answers_left > 0 and waited_s < self._gpus.fresh_after_s:
                return None
            self._fresh_answers_left -= 1
            run.table.discover()
            return {"text": self._sampler.holders.after_failure(watch)}
        own = {gpu.index for gpu in self._gpus_of(name)}
        pending = (each for each in self._footprints.values() if each.ended_at is not None)
        # A server that is being ended also has its port to give up.
        is_ending = self._endings.under_way and waited_s < policy.RELEASE_S
        if is_ending or any(not own or own & each.shares.keys() for each in pending):
            return None
        dead = [gpu for gpu in self._gpus_of(name) if gpu.index in self._dead]
        if dead and not (others := self._others_for(name, watch)):
            self._give_up_on(name, watch)
        elif dead and self._has_kill_option and question.get("may_leave"):
            run.journal.warn_once("gpu-worker-dropped", words.handed_over(dead, name, others), name, name)
            return {"leave": True}
        return {}


def _tests_in(news: dict[str, Any]) -> list[str]:
    return [str(each) for each in news.get("tests", ())]
