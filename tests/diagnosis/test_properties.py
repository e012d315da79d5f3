"""What must hold of the pure diagnosis, whatever the scene."""

from dataclasses import replace
from unittest import mock

from diagnosis.scripting import HANG_AFTER_S, PATIENCE_S, case_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gputop_tests.diagnosis.case import Grade, Level
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy.limits import Known, limits_of
from gputop_tests.diagnosis.progress import trails
from gputop_tests.diagnosis.progress.meter import Meter
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.diagnosis.words.explanation import explain
from gputop_tests.model.gpus import Gpu, GpuUse
from gputop_tests.model.processes import Awaited, Call, Process, Scene, Thing, Thread, Usage, Wait
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame, ThreadStack

WORKER, CHILD, OUTSIDER = PIDS = (100, 200, 300)
seeded = settings(max_examples=100, phases=[Phase.generate])

_THINGS = {
    Call.FUTEX: [None, None, Thing.MUTEX, Thing.SHARED_MEMORY],
    Call.READ: [Thing.PIPE_DATA, Thing.SOCKET, Thing.REMOTE, Thing.TERMINAL],
    Call.ACCEPT: [Thing.LISTENER],
    Call.WRITE: [Thing.PIPE_ROOM],
    Call.POLL: [Thing.PIPE_DATA, Thing.SOCKET],
    Call.CHILD: [Thing.CHILD],
    Call.FILE_LOCK: [Thing.FILE_LOCK],
}
_CALLS = [*_THINGS, Call.FUTEX, Call.FUTEX, Call.SLEEP, Call.EVENT_LOOP, Call.SIGNAL, Call.GPU, Call.STOPPED]


def random_wait(dice, pid, tids):
    call = dice.choice(_CALLS)
    thing = dice.choice(_THINGS.get(call, [None]))
    can_time_out = call in (Call.FUTEX, Call.POLL, Call.EVENT_LOOP)
    lengths = (
        [None, None, 5.0, 300.0, 9000.0] if can_time_out else [5.0, 300.0, 9000.0] if call is Call.SLEEP else [None]
    )
    length_s = dice.choice(lengths)
    if thing is Thing.MUTEX:
        owner = dice.choice([*tids, None])
        awaited = [Awaited(thing, pids=(pid,), tid=owner) if owner else Awaited(thing, dead=True)]
    elif thing is Thing.LISTENER:
        awaited = [Awaited(thing, "127.0.0.1:80")]
    elif thing in (Thing.REMOTE, Thing.TERMINAL):
        awaited = [Awaited(thing, hidden=True)]
    else:
        others = dice.sample([each for each in PIDS if each != pid], dice.randint(1, 2))
        awaited = [Awaited(thing, pids=tuple(others))] if thing else []
    return Wait(call, (1, 1), length_s is not None, length_s, awaited=tuple(awaited))


def random_process(dice, pid):
    tids = list(range(pid, pid + dice.randint(1, 3)))
    # The last of several threads may be one that runs no Python.
    native = tids[1:][-1:] if dice.random() < 0.5 else []
    name, library = dice.choice([("", "libcuda.so.1"), ("pt_nccl_watchdg", ""), ("", "libother.so")])
    threads = tuple(
        Thread(
            pid, tid, name * (tid in native), random_wait(dice, pid, tids), runs=1, library=library * (tid in native)
        )
        for tid in tids
    )
    if threads[0].wait.call is Call.STOPPED:
        threads = tuple(replace(thread, wait=threads[0].wait) for thread in threads)
    own, join = Frame("f", "test.py", 1, own=True), Frame("join", "threading.py", 1)
    frames = [(own,), (join, own), (Frame("sync", "fsspec/asyn.py", 1), own)]
    stacks = [
        ThreadStack(pid, tid, "", dice.choice(frames), only_beats=dice.random() < 0.25)
        for tid in tids
        if tid not in native
    ]
    return Process(pid, WORKER if pid == CHILD else 1, "python", threads, stacks=tuple(stacks))


# Drawing each field through Hypothesis would take several times as long as the tests themselves.
worlds = st.randoms(use_true_random=True).map(lambda dice: [random_process(dice, pid) for pid in PIDS])
gpu_uses = st.builds(
    GpuUse,
    gpu=st.builds(
        Gpu,
        index=st.just(0),
        name=st.just("GPU"),
        busy_pct=st.sampled_from([0, 0, 50, 100]),
        power_w=st.sampled_from([20.0, 250.0]),
        power_cap_w=st.just(300.0),
    ),
    neighbours=st.sampled_from([(), ("pid 7",)]),
)
gpu_sets = st.lists(gpu_uses, max_size=2).map(tuple)


def at(process, now_s):
    """The process as time goes by: its timed waits expire and are made again."""

    def aged(thread):
        length_s = thread.wait.expires_s
        if length_s is None:
            return thread
        turns = int(now_s // length_s)
        return replace(thread, runs=1 + turns, wait=replace(thread.wait, expires_s=(turns + 1) * length_s))

    return replace(process, threads=tuple(map(aged, process.threads)))


def unchanged(process):
    return process


def with_test_in(wait):
    return lambda process: replace(process, threads=(replace(process.threads[0], wait=wait), *process.threads[1:]))


# Ways in which the worker shows progress, or a good reason to make none.
progress = st.sampled_from(
    [with_test_in(wait) for wait in (Wait(Call.FUTEX, (2, 2)), Wait(Call.DEBUGGER), Wait(Call.SUSPENDED))]
)


def play(world, gpus=(), quiet_s=HANG_AFTER_S, blur=unchanged, ending=unchanged, turns=10):
    """Scenes of a world. ``ending`` changes the worker from the tenth on."""
    step_s = max(quiet_s, HANG_AFTER_S) / 10
    scenes = []
    for turn in range(1, turns + 1):
        worker, *others = (blur(at(each, turn * step_s)) for each in world)
        processes = (ending(worker) if turn >= 10 else worker, *others)
        scenes.append(Scene(turn * step_s, {each.pid: each for each in processes}))
    return case_of(scenes, quiet_s, gpus=gpus)


def judge(*arguments, **options):
    return diagnose(play(*arguments, **options))


def confidence(finding):
    return (finding.level is Level.HANG) + finding.certain


def test_the_scenes_include_every_grade():
    seen = set()

    @settings(seeded, max_examples=400)
    @given(worlds, gpu_sets, st.just(unchanged) | progress)
    def collect(world, gpus, ending):
        case = play(world, gpus, ending=ending)
        finding = diagnose(case)
        assert explain(case, finding).summary
        seen.add(finding.grade)

    collect()
    assert seen == set(Grade)


@seeded
@given(worlds, gpu_sets, st.floats(0, HANG_AFTER_S, exclude_max=True))
def test_recent_progress_never_yields_a_verdict(world, gpus, quiet_s):
    assert judge(world, gpus, quiet_s).level not in (Level.HANG, Level.SUSPECT)


@seeded
@given(worlds, gpu_sets)
def test_beside_a_busy_gpu_only_a_proof_is_a_hang(world, gpus):
    finding = judge(world, (*gpus, GpuUse(Gpu(1, "GPU", busy_pct=1))), PATIENCE_S)
    assert finding.certain or finding.level is not Level.HANG


@settings(seeded, max_examples=50)
@given(st.lists(st.floats(0.06, 4), min_size=200, max_size=200), st.sampled_from([2.0, 10.0, 60.0]))
def test_steady_cpu_use_is_never_quiet_for_long(shares, hang_after_s):
    meter, tick_s = Meter(0.0), min(1, hang_after_s / 8)
    for tick, share in enumerate(shares, 1):
        meter = meter.plus(tick * tick_s, Usage(share * tick_s), hang_after_s)
        assert tick * tick_s - meter.worked_at <= hang_after_s / 2


def test_a_heartbeat_is_not_work():
    meter = Meter(0.0)
    for second in range(1, 600):
        burst_s = 0.1 if second % 10 == 0 else 0
        meter = meter.plus(second, Usage(0.01 + burst_s, io_bytes=8000, io_calls=100), HANG_AFTER_S)
    assert meter.worked_at == 0


def without_stacks(process):
    return replace(process, stacks=(), stacks_failed=True)


def without_names(process):
    return replace(process, threads=tuple(replace(each, name="", library="") for each in process.threads))


def respelled(process):
    """Its loops do the same, in words that prove nothing."""
    return replace(process, stacks=tuple(replace(each, only_beats=False) for each in process.stacks))


def installed(process):
    def moved(frame):
        return replace(frame, file=f"package/{frame.file}", own=False) if frame.own else frame

    return replace(
        process, stacks=tuple(replace(each, frames=tuple(map(moved, each.frames))) for each in process.stacks)
    )


def without_call_arguments(process):
    def blurred(wait):
        if wait.call in (Call.STOPPED, Call.CHILD, Call.GPU):
            return wait
        awaited = () if wait.call in (Call.FUTEX, Call.SLEEP) else (Awaited(Thing.OTHER, hidden=True),)
        return Wait(wait.call, timed=wait.call is Call.SLEEP or None, awaited=awaited)

    return replace(process, threads=tuple(replace(each, wait=blurred(each.wait)) for each in process.threads))


def without_other_ends(process):
    def blurred(wait):
        ends = [each if each.thing is Thing.MUTEX else Awaited(Thing.OTHER, hidden=True) for each in wait.awaited]
        return replace(wait, awaited=tuple(ends))

    return replace(process, threads=tuple(replace(each, wait=blurred(each.wait)) for each in process.threads))


blurs = st.sampled_from([without_stacks, without_names, respelled, without_call_arguments, without_other_ends])
quiet_times = st.sampled_from([HANG_AFTER_S, PATIENCE_S])


@seeded
@given(worlds, gpu_sets, blurs | st.just(unchanged), quiet_times, progress)
def test_progress_is_seen_whatever_else_goes_on(world, gpus, blur, quiet_s, ending):
    first, second = (judge(world, gpus, quiet_s, blur, ending, turns).level for turns in (10, 11))
    # A thread that leaves a loop must be seen outside it twice.
    assert first is Level.HEALTHY or (first, second) == (Level.WAITING, Level.HEALTHY)


@seeded
@given(worlds, st.just(unchanged) | progress)
def test_the_short_cut_for_resting_threads_changes_no_trail(world, ending):
    with mock.patch.object(trails, "_is_still_at_rest", return_value=False):
        worked_out = play(world, ending=ending, turns=13).trails
    assert play(world, ending=ending, turns=13).trails == worked_out


@settings(seeded, max_examples=300)
@given(worlds, gpu_sets, blurs, quiet_times)
def test_ignorance_only_delays(world, gpus, blur, quiet_s):
    assert confidence(judge(world, gpus, quiet_s, blur)) <= confidence(judge(world, gpus, quiet_s))


@seeded
@given(worlds, gpu_sets, quiet_times)
def test_where_code_is_installed_changes_no_grade(world, gpus, quiet_s):
    assert judge(world, gpus, quiet_s, installed).grade is judge(world, gpus, quiet_s).grade


@seeded
@given(worlds, gpu_sets, blurs | st.just(installed))
def test_nothing_is_silent_for_ever(world, gpus, blur):
    # Sleeps beside a partial load are a loop of launches, which is progress.
    gpus = tuple(use for use in gpus if use.gpu.busy_pct in (0, 100))
    first, last = (judge(world, gpus, quiet_s, blur) for quiet_s in (HANG_AFTER_S, PATIENCE_S))
    assert first.level in (Level.HANG, Level.SUSPECT) or first.kind is Kind.TIMER
    assert last.level in (Level.HANG, Level.SUSPECT)
    assert limits_of(Settings(on_hang="kill", on_suspect="kill"), Known()).ends(last.level, PATIENCE_S)


@seeded
@given(worlds, gpu_uses, st.sampled_from([{"busy_pct": None}, {"power_w": None}, {"fault": "not responding"}]))
def test_an_unknown_reading_of_a_gpu_never_raises_confidence(world, use, loss):
    blurred = use._replace(gpu=replace(use.gpu, **loss))
    finding = judge(world, (blurred,))
    if finding.certain:
        # No GPU can end a lock cycle, so the proof must stand without one.
        assert judge(world).certain
    else:
        assert confidence(finding) <= confidence(judge(world, (use,)))
