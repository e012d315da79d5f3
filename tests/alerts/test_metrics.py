import os
import re
import stat
import subprocess

import pytest
from harness import PATIENCE_S, REPOSITORY, wait_for
from reporting import HOSTILE, TEST, Run, crash, hang, kill, program, run_start

from gputop_tests import alerts
from gputop_tests.alerts import metrics_file
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.settings import Settings

RUN = 'host="runner-7",pid="10"'
SAMPLE = ev.Sample(
    workers=(ev.WorkerSample("gw0", "hang", "call", TEST, in_test_s=70.0, quiet_s=61.5),),
    gpus=(Gpu(0, "W7900", 25, 2**30, 2**35), Gpu(1, "W7900", fault="lost")),
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_file, "CLOSE_WITHIN_S", PATIENCE_S)
    return tmp_path / "gputop.prom"


def start(path, warn=None, **fields):
    return Run(*alerts.build(Settings(metrics_file=path), warn or print)).emit(run_start(**fields))


def values(path, holding=""):
    text = wait_for(lambda: path.exists() and holding in (text := path.read_text()) and text, holding)
    pairs = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    assert len(dict(pairs)) == len(pairs)
    return {series: float(value) for series, value in pairs}


def test_the_file_follows_a_hang_and_stops_claiming_it_when_the_run_is_over(path):
    run = start(path).emit(hang(), SAMPLE)
    live = values(path, "gputop_gpu_busy_ratio")
    assert live[f'gputop_verdict{{{RUN},worker="gw0",test="{TEST}",verdict="hang",kind="futex"}}'] == 1
    assert live[f'gputop_worker_quiet_seconds{{{RUN},worker="gw0"}}'] == 61.5
    assert [value for series, value in live.items() if "busy" in series] == [0.25], "an unknown load is not 0"
    run.emit(ev.RunEnd(exit_code=130)).close()
    final = values(path)
    assert final[f'gputop_incidents_total{{{RUN},type="hang"}}'] == 1
    assert (final[f"gputop_run_active{{{RUN}}}"], final[f"gputop_run_exit_code{{{RUN}}}"]) == (0, 130)
    assert final['gputop_monitor_running{file="gputop.prom"}'] == 0
    assert not any(series.startswith(("gputop_verdict", "gputop_gpu")) for series in final)
    assert os.listdir(path.parent) == [path.name] and stat.S_IMODE(path.stat().st_mode) == 0o644


def test_runs_share_the_file_and_no_series_repeats(path):
    first, twin, other = start(path), start(path), start(path, host="runner-8")
    first.close()
    other.emit(crash())
    shared = values(path, 'gputop_last_incident_timestamp_seconds{host="runner-8"')
    assert shared[f"gputop_run_active{{{RUN}}}"] == shared['gputop_monitor_running{file="gputop.prom"}'] == 1
    twin.close()
    other.close()


def test_the_file_stays_fresh_between_runs_and_forgets_old_ones(path, monkeypatch):
    monkeypatch.setattr(metrics_file, "REFRESH_EVERY_S", 0.05)
    monkeypatch.setattr(metrics_file, "KEEP_ENDED_RUNS_S", 0)
    with metrics_file.kept_fresh(path, print):
        run = start(path)
        values(path, RUN)
        run.close()
        wait_for(lambda: RUN not in path.read_text())
        updated = 'gputop_last_update_timestamp_seconds{file="gputop.prom"}'
        before = values(path)[updated]
        wait_for(lambda: values(path)[updated] > before)


def test_a_path_that_is_no_file_is_left_alone_with_one_warning(path):
    os.mkfifo(path)
    warnings = []
    run = start(path, lambda kind, summary: warnings.append(summary))
    wait_for(lambda: warnings)
    run.emit(hang(), kill()).close()
    assert len(warnings) == 1 and "not a regular file" in warnings[0] and path.is_fifo()


def test_promtool_accepts_the_metrics_and_the_rules_use_only_those(path):
    promtool = program("promtool")
    run = start(path, host=HOSTILE).emit(ev.Collected(tests=3), crash(), hang(test=HOSTILE), SAMPLE)
    names = {series.partition("{")[0] for series in values(path, "gputop_gpu_fault")}
    checked = subprocess.run([promtool, "check", "metrics"], input=path.read_bytes(), capture_output=True)
    run.close()
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")
    assert set(re.findall(r"(?<![:\w])gputop_\w+", (REPOSITORY / "deploy/alerts.yml").read_text())) <= names


def test_the_alert_rules_pass_their_promtool_tests():
    command = [program("promtool"), "test", "rules", REPOSITORY / "deploy/alerts.test.yml"]
    tested = subprocess.run(command, capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout + tested.stderr
