"""The cheap readings that every tick takes: counters, GPUs, output, limits and the kernel log."""

from __future__ import annotations

from operator import attrgetter

from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy.states import Stage
from gputop_tests.diagnosis.progress import clocks
from gputop_tests.diagnosis.words.crashes import RAISE_FILE_LIMIT
from gputop_tests.diagnosis.words.gpu_warnings import GpuWarnings
from gputop_tests.diagnosis.words.phrases import wait_word
from gputop_tests.engine.gpu_holders import GpuHolders
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import size

_LIMITS_EVERY_S, _LIMITS_AT_ONCE = 1.9, 48
_FILES_NEAR = 0.8
_SHOW_QUIET_FROM_S = 2.0
_PRESSURES = {
    "memory-limit": "The run's cgroup uses {used} of its {limit} of memory. At the limit the kernel kills a process.",
    "process-limit": "The run's cgroup has {used} of its {limit} processes and threads. In Docker, raise --pids-limit.",
    "shm-full": "/dev/shm holds {used} of {limit}. Once it is full, workers get SIGBUS. In Docker, raise --shm-size.",
}


class Sampler:
    def __init__(self, run: Run, roster: Roster) -> None:
        self._run = run
        self._roster = roster
        self._gpus = run.sources.gpus
        self._gpu_warnings = GpuWarnings()
        self.holders = GpuHolders(run)
        self._limits_at = self._gpus_at = 0.0
        self._named: set[str] = set()

    def take_pulses(self, now: float) -> None:
        """Note which tests' threads have run. This is cheap enough to keep its pace in any crowd."""
        for watch in self._run.watches.values():
            readings, pulse = watch.readings, self._run.sources.pulse(watch.info.pid, watch.lead_tid)
            if pulse is None or pulse != readings.pulse:
                readings.pulse, readings.pulsed_at = pulse, now
            watch.progress = clocks.after_running(watch.progress, readings.pulsed_at)

    def read(self, now: float, elapsed_s: float) -> None:
        run, journal = self._run, self._run.journal
        self.read_gpus()
        self.read_kernel_log()
        if now - self._gpus_at >= run.settings.hang_after / 20:
            self._gpus_at = now
            run.gpu_history.append((now, self._gpus.gpus))
        printed_bytes, self._roster.unsampled_bytes = self._roster.unsampled_bytes, 0
        living = [each for each in run.watches.values() if each.gone_at is None]
        others_are_busy = any(
            not (each.info.coordinator or each.info.idle or each.excuse is Kind.WAITS_FOR_WORKER) for each in living
        )
        for watch in living:
            info, readings = watch.info, watch.readings
            reading = self._reading(watch, now, elapsed_s, printed_bytes)
            if watch.excuse in (Kind.DEBUGGER, Kind.SUSPENDED, Kind.OUTPUT_BLOCKED):
                watch.tests.excused_s += elapsed_s
            # A coordinator is judged only when every other worker is idle or waits for another.
            is_spared = info.idle or info.exempt or info.debugging or (info.coordinator and others_are_busy)
            was_judged, readings.judged = readings.judged, not (is_spared or watch.ending)
            if readings.judged and (was_judged or not info.coordinator):
                watch.progress = clocks.after_reading(watch.progress, reading, watch.limits.hang_after_s)
            else:
                watch.restart(now)
        if now - self._limits_at >= _LIMITS_EVERY_S:
            self._limits_at = now
            with journal.guard("the limits"):
                self._check_limits(now)

    def read_gpus(self) -> None:
        with self._run.journal.guard("the GPU source"):
            for notice in self._gpus.poll(self.holders.of):
                self._run.journal.emit(notice)

    def skip(self, seconds: float, now: float) -> None:
        """Discount time that must not count against any worker, because the machine slept or the run was suspended."""
        for watch in self._run.watches.values():
            watch.progress = clocks.after_gap(watch.progress, now, seconds)
            watch.tests.excused_s += seconds

    def read_kernel_log(self) -> None:
        with self._run.journal.guard("the kernel log"):
            for message in self._run.sources.kernel_log.poll():
                self._run.journal.emit(message)

    def sample(self, now: float) -> ev.Sample:
        rows = tuple(self._row(watch, now) for watch in self._run.watches.values())
        return ev.Sample(workers=rows, gpus=self._gpus.gpus)

    def _reading(self, watch: Watch, now: float, elapsed_s: float, run_printed_bytes: int) -> clocks.Reading:
        """Read the worker's CPU share, memory, output and GPUs."""
        run, table, readings, printed_bytes = self._run, self._run.table, watch.readings, 0
        usage, rss_before = table.usage(watch.family), readings.rss_bytes
        processes = [table.tracked[pid] for pid in watch.family if pid in table.tracked]
        readings.cpu_pct = (readings.cpu_pct + 100 * usage.cpu_s / elapsed_s) / 2
        if usage.cpu_s or not readings.rss_bytes:
            readings.ran_at, readings.rss_bytes = now, sum(each.counters.rss_bytes for each in processes)
        # A child that came and went between two ticks may have printed something.
        if readings.ran_at == now or watch.info.output_files or watch.progress.look_began_at >= now - 2 * elapsed_s:
            printed_bytes = self._roster.read_output(watch)
        readings.gpus = self._gpus.uses(watch.family)
        for notice in self._gpu_warnings.check(watch.name, watch.tests.finished, readings.gpus):
            run.journal.emit(notice)
        return clocks.Reading(
            now,
            usage,
            printed_bytes if watch.tests.capture else run_printed_bytes,
            readings.rss_bytes - rss_before,
            any(each.usage.cpu_s for each in processes if each.pid != watch.info.pid),
            any(run.world.signaller.disturbed_at(each.handle) > now - elapsed_s for each in processes),
            readings.gpus,
            self._outsiders(watch.seen.dependencies),
            self._outsiders(watch.seen.bystanders),
        )

    def _outsiders(self, pids: frozenset[int]) -> clocks.Outsiders | None:
        return clocks.Outsiders(self._run.table.usage(pids), self._gpus.uses(pids)) if pids else None

    def _check_limits(self, now: float) -> None:
        run = self._run
        for pressure in run.sources.limits.read():
            amount = str if pressure.kind == "process-limit" else size
            summary = _PRESSURES[pressure.kind].format(used=amount(pressure.used), limit=amount(pressure.limit))
            run.warnings.add(pressure.kind)
            run.journal.warn_once(pressure.kind, summary)
        due = (watch for watch in run.watches.values() if watch.readings.ran_at > watch.readings.limits_at)
        for watch in sorted(due, key=attrgetter("readings.limits_at"))[:_LIMITS_AT_ONCE]:
            files, watch.readings.limits_at = run.sources.open_files(watch.info.pid), now
            if files:
                watch.readings.file_limit = files.limit
            if files and files.used >= _FILES_NEAR * files.limit and files.kind not in watch.readings.warnings:
                watch.readings.warnings.add(files.kind)
                summary = f"{watch.name} has {files.used} files open, and its file descriptor limit is {files.limit}."
                run.journal.warn(files.kind, f"{summary} {RAISE_FILE_LIMIT}", watch.name)
        names = {watch.name for watch in run.watches.values()}
        for name in self._named - names:
            self._gpu_warnings.forget(name)
        self._named = names

    def _row(self, watch: Watch, now: float) -> ev.WorkerSample:
        info, limits, readings, finding = watch.info, watch.limits, watch.readings, watch.progress.finding
        quiet_s = watch.quiet_s(now)
        is_quiet = quiet_s >= min(_SHOW_QUIET_FROM_S, limits.hang_after_s / 2)
        if watch.ending or watch.state.stage is Stage.ENDING:
            status = "ending"
        elif watch.verdict:
            status = watch.verdict.type
        elif watch.excuse and watch.excuse in (Kind.DEBUGGER, Kind.SUSPENDED):
            status = watch.excuse.value
        elif info.idle or (info.coordinator and not readings.judged):
            status = "idle"
        else:
            status = "waiting" if is_quiet else "working"
        wait = wait_word(finding.wait) if finding and (is_quiet or watch.seen.dependencies) else ""
        if is_quiet and not wait and self._run.journal.viewers:
            call = self._run.sources.kernel_call(info.pid, watch.lead_tid)
            wait = wait_word(call) if call else ""
        next_step = limits.next_step(finding) if finding and status in ("suspect", "hang") else None
        held = [use.held_bytes for use in readings.gpus if use.held_bytes is not None]
        return ev.WorkerSample(
            watch.name,
            status,
            info.phase,
            info.test,
            round(watch.in_test_s(now), 1),
            round(quiet_s, 1),
            None if info.exempt else limits.hang_after_s,
            round(readings.cpu_pct, 1),
            readings.rss_bytes,
            tuple(use.gpu.index for use in readings.gpus),
            sum(held) if held else None,
            wait,
            next_step,
            round(limits.next_step_in_s(finding, quiet_s), 1) if finding and next_step else None,
        )
