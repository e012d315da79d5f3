from gputop_tests.alerts.log_text import brief_stacks
from gputop_tests.diagnosis.words import stacks
from gputop_tests.model.stacks import Frame, StackGroup, ThreadStack

OWN = Frame("test_it", "test_it.py", 3, own=True)
RUNNER = [
    Frame("call", "_pytest/runner.py", 1),
    Frame("hook", "pluggy/_hooks.py", 1),
    Frame("main", "xdist/remote.py", 1),
]


def test_the_runner_is_folded_and_nameless_frames_get_their_library():
    nameless, interpreter = Frame("", "libiree.so", native=True), Frame("eval", "libpython3.11.so", native=True)
    folded = stacks.fold([nameless, nameless, interpreter, OWN, *RUNNER])
    assert folded == (
        Frame("(2 frames without symbols)", "libiree.so", native=True, folded=2),
        OWN,
        Frame("... 3 pytest frames", folded=3),
    )


def test_identical_stacks_are_grouped_with_the_odd_one_first():
    def rank(number, call):
        frames = (Frame(call, "torch/distributed/distributed_c10d.py", 1), OWN)
        return ThreadStack(number, number, "MainThread", frames, rank=number)

    groups = stacks.group([rank(n, "recv" if n == 2 else "all_reduce") for n in range(8)], {}, {}, None)
    assert [(len(group.members), group.frames[0].function) for group in groups] == [(1, "recv"), (7, "all_reduce")]
    assert groups[0].members[0].startswith("rank 2")


def test_an_alert_leaves_out_a_launcher_that_runs_none_of_the_users_code():
    joining, own = Frame("_join_processes", "torch/testing/run.py", 7), Frame("test_it", "test_it.py", 3, own=True)
    rank = StackGroup(("rank 1",), (own,), ranks=(1,))
    assert "_join_processes" not in "".join(brief_stacks([StackGroup(("gw0",), (joining,)), rank]))
    assert "_join_processes" in "".join(brief_stacks([StackGroup(("gw0",), (joining, own)), rank]))
