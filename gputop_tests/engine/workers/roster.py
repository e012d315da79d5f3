"""The list of workers, with each one's tests and output."""

from __future__ import annotations

import itertools
import os
import time

import psutil

from gputop_tests.diagnosis.progress.clocks import Progress
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import LAST_OUTPUT_CHARACTERS, RankJob, TestLog, Watch
from gputop_tests.model import events as ev
from gputop_tests.probe.launchers import Membership, is_launcher
from gputop_tests.sources.runners.base import Runner, WorkerInfo

_OUTPUT_BYTES, _VIEWED_OUTPUT_BYTES = 32 * 1024, 256 * 1024


class Roster:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.claimed: dict[int, WorkerInfo] = {}
        self._families_as_of: object = None
        self.junit_paths: set[str] = set()
        self.rank_jobs: dict[str, RankJob] = {}
        # A worker has left with a test that its runner never finished.
        self.left_unfinished = False
        # How many bytes the run has printed since the last tick, and what the runners have not been given yet.
        self.unsampled_bytes = 0
        self._unpolled_output = ""
        # Output can be newer than what the runners last said. It waits for their news of workers and of collection,
        # from which the journal learns the secrets to mask in it.
        self._held_output: list[ev.Output] = []

    def add(self, runner: Runner, info: WorkerInfo, handle: psutil.Process | None) -> None:
        run = self._run
        taken = {watch.name for watch in run.watches.values()}
        names = itertools.chain([info.name], (f"{info.name}-{number}" for number in itertools.count(2)))
        name = next(each for each in names if each not in taken)
        tests, progress = TestLog(run.sources.capture(info.pid)), Progress(run.now())
        watch = Watch(name, info, runner, handle, run.settings, tests, progress, info.steps, frozenset([info.pid]))
        run.watches[info.pid], watch.is_replacement = watch, bool(info.stack_file) and run.ended_a_test
        if not info.stand_in:
            self.claimed[info.pid] = info
        self._families_as_of = None
        start = ev.WorkerStart(worker=name, pid=info.pid, runner=info.runner, on_kill=info.on_kill)
        start.coordinator = info.coordinator
        if info.membership:
            start.rank, start.job_size = info.membership.rank, info.membership.size
            self._join_job(watch, info.membership)
        run.journal.emit(start)

    def remove(self, watch: Watch) -> None:
        run, info = self._run, watch.info
        if run.watches.get(info.pid) is not watch:
            return
        del run.watches[info.pid]
        watch.gone_at = watch.gone_at or run.now()
        self.claimed.pop(info.pid, None)
        self._families_as_of = None
        self.left_unfinished |= watch.tests.running is not None or (watch.ending and bool(run.journal.state.cancel))
        if info.junit_path:
            self.junit_paths.add(info.junit_path)
        for fd in info.output_files:
            os.close(fd)
        info.output_files = ()
        watch.tests.capture.close()
        watch.runner.forget(info)
        if any(event.worker == watch.name for event in self._held_output):
            self.release_output()
        run.journal.emit(ev.WorkerEnd(worker=watch.name))

    def update_families(self) -> None:
        table, watches = self._run.table, self._run.watches
        if self._families_as_of != table.version:
            self._families_as_of = table.version
            for pid, members in table.families(watches).items():
                watches[pid].family = frozenset(members)

    def begin_test(self, watch: Watch, test: str, at: float) -> None:
        self.finish_test(watch, "unknown")
        watch.tests.past = past = self._run.past_runs.times(test)
        start = ev.TestStart(time=at, worker=watch.name, test=test, usual_s=past.usual_s)
        watch.tests.begin(start, self._run.now())
        self._run.journal.emit(start)

    def finish_test(self, watch: Watch, outcome: str, detail: str | None = None) -> None:
        """Record the end of the worker's running test, for cases in which its runner will not report it."""
        if watch.tests.running:
            spent_s = round(watch.in_test_s(self._run.now()), 3)
            ended = ev.TestEnd(worker=watch.name, test=watch.tests.running.test, outcome=outcome, duration_s=spent_s)
            ended.detail = detail
            self.test_ended(watch, ended)

    def test_ended(self, watch: Watch, ended: ev.TestEnd) -> None:
        if watch.tests.longest_quiet_s >= watch.settings.hang_after / 2:
            ended.quiet_s = round(watch.tests.longest_quiet_s, 1)
        watch.tests.running = None
        watch.tests.finished += 1
        watch.tests.doubts_shared_processes &= ended.outcome != "passed"
        watch.tests.earlier.append(ended)
        if watch.job:
            watch.tests.all_ends.append(ended)
        self._run.journal.emit(ended)

    def read_output(self, watch: Watch) -> int:
        """Read the worker's capture files, and return how many bytes its test has printed since the last call."""
        files, watch.info.output_files = watch.info.output_files, ()
        for fd in files:
            watch.tests.capture.adopt(fd)
        if not watch.tests.capture and not watch.info.stand_in:
            watch.tests.capture.look()
        text, count = watch.tests.capture.read()
        if text:
            watch.tests.last_read = time.time(), text
            self.printed(watch, text)
        return count

    def read_run_output(self) -> None:
        """Record the run's output. It counts as the worker's too, if there is only one and it has no capture files."""
        run = self._run
        printout = run.target.take_output(_VIEWED_OUTPUT_BYTES if run.journal.viewers else _OUTPUT_BYTES)
        if not printout.total_bytes:
            return
        self.unsampled_bytes += printout.total_bytes
        self._unpolled_output += printout.lines
        run.last_output = (run.last_output + printout.text)[-2 * LAST_OUTPUT_CHARACTERS :]
        self._held_output.append(ev.Output(worker=None, text=printout.text, skipped=printout.skipped_bytes))
        watches = list(run.watches.values())
        if len(watches) == 1 and not watches[0].tests.capture:
            watches[0].tests.printed(printout.text, run.now())

    def take_unpolled_output(self) -> str:
        self.read_run_output()
        output, self._unpolled_output = self._unpolled_output, ""
        return output

    def printed(self, watch: Watch, text: str) -> None:
        watch.tests.printed(text, self._run.now())
        self._held_output.append(ev.Output(worker=watch.name, text=text))
        if watch.tests.running or watch.tests.finished or watch.gone_at is not None:
            self.release_output()

    def release_output(self) -> None:
        held, self._held_output = self._held_output, []
        for event in held:
            self._run.journal.emit(event)

    def _join_job(self, watch: Watch, membership: Membership) -> None:
        known = self.rank_jobs.get(membership.job)
        if known is None or any(each.rank == watch.rank or each.ending for each in known.members):
            known = self.rank_jobs[membership.job] = RankJob(membership.size)
        table = self._run.table
        parent = table.parents.get(watch.info.pid, 0)
        watch.job, watch.has_wrapper = known, parent in table.parents and not is_launcher(table.command(parent))
        known.members.append(watch)
