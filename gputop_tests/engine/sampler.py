"""The cheap readings that every tick takes: counters, GPUs, output, limits and the kernel log."""

from __future__ import annotations

from operator import attrgetter

from gputop_tests.diagnosis.crashes import RAISE_FILE_LIMIT
from gputop_tests.diagnosis.gpu import GpuActivity, GpuWarnings, activity
from gputop_tests.engine.roster import Roster
from gputop_tests.engine.run import Run
from gputop_tests.engine.worker import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import size
from gputop_tests.sources import limits
from gputop_tests.sources.gpus import GpuWatcher
from gputop_tests.sources.kernel_log import KernelLog
from gputop_tests.sources.waits.inspector import kernel_wait

_LIMITS_EVERY_S, _LIMITS_AT_ONCE = 1.9, 48
_FILES_NEAR = 0.8
_SHOW_QUIET_FROM_S = 2.0
_PRESSURES = {
    "memory-limit": "The run's cgroup uses {used} of its {limit} of memory. At the limit the kernel kills a process.",
    "process-limit": "The run's cgroup has {used} of its {limit} processes and threads. In Docker, raise --pids-limit.",
    "shm-full": "/dev/shm holds {used} of {limit}. Once it is full, workers get SIGBUS. In Docker, raise --shm-size.",
}


class Sampler:
    def __init__(self, run: Run, roster: Roster, interval_s: float) -> None:
        self._run = run
        self._roster = roster
        self.gpus = GpuWatcher(run.settings.sysfs, interval_s)
        self._gpu_warnings = GpuWarnings()
        self._kernel = KernelLog()
        run.unread += filter(None, [self._kernel.unavailable])
        self._limits = limits.RunLimits(run.target.pid)
        self._limits_at = self._gpus_at = 0.0
        self._named: set[str] = set()
        # What the run has printed since the last tick.
        self.printed_bytes = 0

    def read(self, now: float, elapsed_s: float) -> None:
        run, journal = self._run, self._run.journal
        with journal.guard("the GPU source"):
            for notice in self.gpus.poll():
                journal.emit(notice)
        self.read_kernel_log()
        if now - self._gpus_at >= run.settings.hang_after / 20:
            self._gpus_at = now
            run.gpu_history.append((now, self.gpus.gpus))
        # A coordinator is only judged once it is the one that everybody waits for.
        others_busy = any(
            not (each.job.coordinator or each.job.idle or each.excuse == "waits-for-worker")
            for each in run.watches.values()
            if each.gone_at is None
        )
        for watch in run.watches.values():
            job = watch.job
            watch.judged = not (job.idle or job.exempt or job.debugging or watch.ending or watch.gone_at is not None)
            watch.judged &= not (job.coordinator and others_busy)
            self._weigh(watch, now, elapsed_s)
        self.printed_bytes = 0
        if now - self._limits_at >= _LIMITS_EVERY_S:
            self._limits_at = now
            with journal.guard("the limits"):
                self._check_limits(now)

    def read_kernel_log(self) -> None:
        with self._run.journal.guard("the kernel log"):
            for message in self._kernel.poll():
                self._run.journal.emit(message)

    def sample(self, now: float) -> ev.Sample:
        return ev.Sample(
            workers=tuple(self._row(watch, now) for watch in self._run.watches.values()), gpus=self.gpus.gpus
        )

    def close(self) -> None:
        self.gpus.close()
        self._kernel.close()

    def _weigh(self, watch: Watch, now: float, elapsed_s: float) -> None:
        run, table = self._run, self._run.table
        hang_after_s = watch.hang_after_s(run.settings.hang_after)
        usage = table.usage(watch.family)
        watch.cpu_pct = (watch.cpu_pct + 100 * usage.cpu_s / elapsed_s) / 2
        printed_bytes = 0
        if usage.cpu_s or watch.job.output_files or not watch.rss_bytes:
            watch.ran_at = now
            watch.rss_bytes = sum(each.counters.rss_bytes for pid in watch.family if (each := table.tracked.get(pid)))
            printed_bytes = self._roster.read_output(watch, now)
        # A worker that has just moved on needs no GPU to show its progress.
        if watch.steps == watch.job.steps or run.journal.viewers or now - watch.gpus_at >= hang_after_s / 12:
            watch.gpus, watch.gpus_at = self.gpus.uses(watch.family), now
            for notice in self._gpu_warnings.check(watch.name, watch.tests_finished, watch.gpus):
                run.journal.emit(notice)
        if watch.steps != watch.job.steps:
            watch.phase_began_at = now
        if watch.excuse in ("debugger", "suspended", "output-blocked"):
            watch.test_began_at = min(now, watch.test_began_at + elapsed_s)
        if watch.steps != watch.job.steps or not watch.judged:
            watch.restart(now)
            return
        gpus = watch.gpus
        if watch.dependencies:
            working = watch.family | watch.dependencies
            usage, gpus = table.usage(working), self.gpus.uses(working)
        if watch.bystanders:
            watch.bystander_meter.add(now, table.usage(watch.bystanders), 0, hang_after_s)
            if any(activity(use) is not GpuActivity.IDLE for use in self.gpus.uses(watch.bystanders)):
                watch.bystander_meter.computed_at = now
        watch.weigh(now, usage, printed_bytes if watch.capture else self.printed_bytes, gpus, hang_after_s)

    def _check_limits(self, now: float) -> None:
        run = self._run
        for pressure in self._limits.read():
            amount = str if pressure.kind == "process-limit" else size
            summary = _PRESSURES[pressure.kind].format(used=amount(pressure.used), limit=amount(pressure.limit))
            run.warnings.add(pressure.kind)
            run.journal.warn_once(pressure.kind, summary)
        due = (watch for watch in run.watches.values() if watch.ran_at > watch.limits_at)
        for watch in sorted(due, key=attrgetter("limits_at"))[:_LIMITS_AT_ONCE]:
            files, watch.limits_at = limits.open_files(watch.job.pid), now
            if files:
                watch.file_limit = files.limit
            if files and files.used >= _FILES_NEAR * files.limit and files.kind not in watch.warnings:
                watch.warnings.add(files.kind)
                summary = f"{watch.name} has {files.used} files open, and its file descriptor limit is {files.limit}."
                run.journal.warn(files.kind, f"{summary} {RAISE_FILE_LIMIT}", watch.name)
        names = {watch.name for watch in run.watches.values()}
        for name in self._named - names:
            self._gpu_warnings.forget(name)
        self._named = names

    def _row(self, watch: Watch, now: float) -> ev.WorkerSample:
        job, hang_after_s = watch.job, watch.hang_after_s(self._run.settings.hang_after)
        quiet_s = watch.quiet_s(now, hang_after_s)
        is_quiet = quiet_s >= min(_SHOW_QUIET_FROM_S, hang_after_s / 2)
        if watch.ending or watch.verdict:
            status = "ending" if watch.ending or not watch.verdict else watch.verdict.type
        elif watch.excuse in ("debugger", "suspended"):
            status = watch.excuse
        elif job.idle or (job.coordinator and not watch.judged):
            status = "idle"
        else:
            status = "waiting" if is_quiet else "working"
        wait = watch.finding.wait if watch.finding and (is_quiet or watch.dependencies) else ""
        if is_quiet and not wait and self._run.journal.viewers:
            wait = kernel_wait(job.pid, watch.lead_tid)
        held = [use.held_bytes for use in watch.gpus if use.held_bytes is not None]
        return ev.WorkerSample(
            watch.name,
            status,
            job.phase,
            job.test,
            round(now - watch.test_began_at, 1) if watch.running else 0.0,
            round(quiet_s, 1),
            None if job.exempt else hang_after_s,
            round(watch.cpu_pct, 1),
            watch.rss_bytes,
            tuple(use.gpu.index for use in watch.gpus),
            sum(held) if held else None,
            wait,
        )
