"""A whole search for the shortest order, with a function in place of each trial's process."""

import io
import itertools
from types import SimpleNamespace

from gputop_tests.commands.repro.invocation import Invocation
from gputop_tests.commands.repro.recorded import Recorded
from gputop_tests.commands.repro.referee import Outcome, Rules
from gputop_tests.commands.repro.session import Session
from gputop_tests.commands.repro.spot import HANG, Spot
from gputop_tests.commands.repro.stage import PytestCommand, Stage
from gputop_tests.commands.repro.trials import Progress, Trials
from gputop_tests.model import events as ev

VICTIM = "a.py::victim"
HUNG = ev.Hang(
    id=1, worker="main", pid=1, test=VICTIM, phase="call", kind="", quiet_s=3, summary="", confidence="likely"
)


def step(n):
    return f"a.py::step[{n}]"


class SimulatedTrials(Trials):
    def __init__(self, folder, run):
        super().__init__(folder, 1, None, folder, Progress(io.StringIO()))
        self.run = run

    def output_of(self, label, invocation, rules):
        return "  -q, --quiet  Decrease verbosity"

    def repeat(self, label, invocation, rules, series, times, enough):
        for _ in range(times):
            self.count += 1
            outcome = self.run(list(invocation.forced_order or invocation.words[1:]), rules)
            series.take(SimpleNamespace(invocation=invocation, folder=self._new_folder()), outcome)
            if enough(series):
                return


def hangs_if(condition):
    def run(tests, rules):
        return Outcome(HUNG, hit=True, started=tests) if condition(tests) else Outcome(exit_code=0, started=tests)

    return run


def search(folder, count, run, confirm_s=3):
    """Returns the result as JSON, and the number of trials."""
    spot, earlier = Spot(HANG, VICTIM, "call"), tuple(map(step, range(count)))
    recorded = Recorded(SimpleNamespace(hang_after_s=60), spot, "main", "pytest", earlier, 60, None, 1, None, {})
    stage = Stage(Invocation(("pytest",), "/"), PytestCommand(("pytest",), (), "/", "/"), can_order=True)
    trials = SimulatedTrials(folder, run)
    return Session(recorded, stage, Rules(spot, 3, 3, 10), confirm_s, 40, trials).run().to_json(), trials.count


def test_one_culprit_among_200_takes_about_a_dozen_trials(tmp_path):
    result, trials = search(tmp_path, 200, hangs_if(lambda tests: step(77) in tests))
    assert (result["tests"], result["minimal"], result["rate"]) == ((step(77), VICTIM), True, 1)
    assert trials <= 14
    assert [str(each) for each in tmp_path.iterdir()] == [result["recording"]]


def test_two_tests_that_are_needed_together(tmp_path):
    result, _ = search(tmp_path, 3, hangs_if(lambda tests: {step(0), step(2)} <= set(tests)))
    assert result["tests"] == (step(0), step(2), VICTIM)


def test_a_test_that_hangs_one_time_in_four(tmp_path):
    runs = itertools.count(1)
    result, _ = search(tmp_path, 0, hangs_if(lambda tests: next(runs) % 4 == 0))
    assert result["tests"] == (VICTIM,)
    assert 0.2 < result["rate"] < 0.3
    assert "3 of " in result["summary"] and "(about 1 in " in result["summary"]


def test_a_test_that_goes_on_when_it_is_given_longer_is_no_hit(tmp_path):
    def run(tests, rules):
        if rules.hold_s < 5:
            return Outcome(HUNG, hit=True, started=tests)
        return Outcome(exit_code=0, started=tests, recovered_s=5)

    result, _ = search(tmp_path, 0, run, confirm_s=60)
    assert not result["reproduced"]
    assert not list(tmp_path.iterdir())
