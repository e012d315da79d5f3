"""A short story for each rule, and a test that no rule can be taken out of its table without a story noticing."""

from dataclasses import replace
from functools import cache

import pytest
from diagnosis.cpu_stories import USING_A_CPU
from diagnosis.scripting import (
    CHILD,
    CHILDS_HELPER,
    HELPER,
    MONITOR,
    OUTSIDER,
    PATIENCE_S,
    TEST,
    Story,
    busy,
    outcome,
    rising,
    switch,
    thread,
)

from gputop_tests.diagnosis import rules
from gputop_tests.diagnosis.progress import effort, trails
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.diagnosis.words.explanation import explain
from gputop_tests.model.gpus import Gpu, GpuUse
from gputop_tests.model.processes import Awaited, Call, Packets, Thing, Traffic

IDLE_GPU, BUSY_GPU = ((GpuUse(Gpu(0, "GPU", busy_pct=load)),) for load in (0, 100))
BLOCKED = thread()
WAITS_FOR_CHILD = thread(Call.CHILD, Awaited(Thing.CHILD, pids=(CHILD,)))
FILLS_ITS_PIPE = thread(Call.WRITE, Awaited(Thing.PIPE_ROOM, pids=(TEST,)), tid=CHILD)
LISTENER = Awaited(Thing.LISTENER, "127.0.0.1:8000")
SERVER = Awaited(Thing.REMOTE, "192.0.2.1:443", hidden=True, inode=7)
LOCAL_SERVER = Awaited(Thing.SOCKET, pids=(OUTSIDER,))
# Docker does not let a socket's timeout be read.
IN_DOCKER = {"timed": None}


def mutex_of(tid):
    return Awaited(Thing.MUTEX, pids=(TEST,), tid=tid)


def receives(bytes_per_s, sends_per_s=0):
    def connections(now_s):
        return (Traffic(SERVER.inode, None, bytes_per_s * now_s, sends_per_s * now_s, now_s, sends_per_s * now_s),)

    return {"connections": connections}


def advancing(now_s):
    return 1, now_s


# fmt: off
HEALTHY = [
    Story("at a pdb prompt", "healthy debugger", thread(Call.READ, inside="pdb.py:interaction")),
    Story("a child held by gdb", "healthy debugger", WAITS_FOR_CHILD, thread(Call.DEBUGGER, tid=CHILD)),
    Story("after Ctrl-Z", "healthy suspended", thread(Call.SUSPENDED)),
    Story("under an editor's debugger", "healthy debugger", BLOCKED, has_debugger=True),
    Story("a download in a library's thread", "healthy working", BLOCKED, worker=receives(100_000)),
    Story("starved of CPU", "healthy working", busy(changed=500, cpu=0.02, in_line=0.95)),
    Story("a wait on the next line", "healthy working", thread(line=switch(1, 60, 2), runs=switch(1, 60, 2))),
    Story("a token stream", "healthy working", thread(Call.READ, SERVER, wakes_every_s=1), worker=receives(9)),
    Story("a child's results, through a pipe", "healthy working",
          thread(Call.READ, Awaited(Thing.PIPE_DATA, pids=(CHILD,)), wakes_every_s=1, read_bytes=rising),
          thread(Call.SLEEP, tid=CHILD, timeout_s=1)),
    Story("answers on a socket whose timeout cannot be read", "healthy working",
          thread(Call.READ, LOCAL_SERVER, wakes_every_s=1, wait=IN_DOCKER), thread(tid=OUTSIDER)),
    Story("a stream that a library hands over", "healthy working", thread(wakes_every_s=1), worker=receives(9)),
    Story("a loop of blocking GPU waits", "healthy working", thread(Call.GPU, wakes_every_s=1), gpus=BUSY_GPU),
    Story("launches paced by sleeps", "healthy working", thread(Call.SLEEP, timeout_s=1),
          gpus=(GpuUse(Gpu(0, "GPU", busy_pct=50)),)),
    Story("a backlog of kernels behind one wait", "healthy working", thread(Call.GPU), gpus=BUSY_GPU,
          worker={"packets": lambda now_s: Packets(finished=now_s, queued=900 - now_s)}),
    Story("output into a pager", "healthy output-blocked",
          thread(Call.WRITE, Awaited(Thing.PIPE_ROOM, pids=(MONITOR,))), monitor=frozenset([MONITOR])),
    Story("a lock that another worker holds", "healthy waits-for-worker",
          thread(Call.FILE_LOCK, Awaited(Thing.FILE_LOCK, pids=(OUTSIDER,))), thread(tid=OUTSIDER),
          colleagues={OUTSIDER: "gw1"}),
]

TOO_EARLY = [
    Story("a five-minute sleep", "waiting timer", thread(Call.SLEEP, timeout_s=300)),
    Story("xdist is about to kill a worker that lingers", "waiting timer",
          BLOCKED, thread(tid=HELPER, timeout_s=70, inside="execnet/multi.py:termkill")),
    Story("blocked for 55 s", "waiting quiet", BLOCKED, quiet_s=55),
    Story("a GPU that stopped 2 s after the test", "waiting quiet", BLOCKED,
          gpus=IDLE_GPU, restless_gpu=BUSY_GPU[0], gpus_idle_s=58),
]

PROVEN = [
    Story("two mutexes, even beside a busy GPU", "certain deadlock",
          thread(Call.FUTEX, mutex_of(HELPER)), thread(Call.FUTEX, mutex_of(TEST), tid=HELPER), gpus=BUSY_GPU),
    Story("a mutex whose owner died", "certain dead-owner", thread(Call.FUTEX, Awaited(Thing.MUTEX, dead=True))),
    Story("a stopped child", "certain stopped", WAITS_FOR_CHILD, thread(Call.STOPPED, tid=CHILD)),
    Story("a child that fills its pipe", "certain full-pipe", WAITS_FOR_CHILD, FILLS_ITS_PIPE),
    Story("a full pipe beside an idle native pool", "certain full-pipe",
          WAITS_FOR_CHILD, FILLS_ITS_PIPE, thread(tid=CHILDS_HELPER, line=None)),
    Story("holding the GIL while joining a thread that wants it", "certain deadlock",
          thread(Call.FUTEX, Awaited(Thing.THREAD, pids=(TEST,), tid=HELPER), owns_gil=True),
          thread(tid=HELPER, timeout_s=0.005)),
]

NOT_PROVEN = [
    Story("holding the GIL while joining a library's thread that polls", "suspect waking-thread",
          thread(Call.FUTEX, Awaited(Thing.THREAD, pids=(TEST,), tid=HELPER), owns_gil=True),
          thread(tid=HELPER, timeout_s=0.005, line=None, inner_library="libsolver.so")),
    Story("a full pipe that a native thread may yet drain", "suspect waking-thread",
          WAITS_FOR_CHILD, FILLS_ITS_PIPE, thread(Call.SLEEP, tid=HELPER, line=None, timeout_s=1)),
    Story("a cycle through a FIFO, which anyone may write to", "suspect open-door",
          WAITS_FOR_CHILD, thread(Call.READ, Awaited(Thing.PIPE_DATA, "/tmp/fifo", (TEST,)), tid=CHILD)),
    Story("a cycle through a socket whose timeout cannot be read", "suspect unseen-wait",
          WAITS_FOR_CHILD, thread(Call.READ, Awaited(Thing.SOCKET, pids=(TEST,)), tid=CHILD, wait=IN_DOCKER)),
    Story("a stopped child, and a timer that may resume it", "suspect waking-thread",
          WAITS_FOR_CHILD, thread(Call.STOPPED, tid=CHILD), thread(tid=HELPER, timeout_s=200)),
]

MAY_BE_WORKING = [
    Story("one wait beside a busy GPU", "suspect gpu-busy", BLOCKED, gpus=BUSY_GPU),
    Story("a backlog that stands still", "suspect gpu-busy", thread(Call.GPU), gpus=BUSY_GPU,
          worker={"packets": Packets(finished=5, queued=900)}),
    Story("an unreadable GPU", "suspect gpu-unknown", BLOCKED, gpus=(GpuUse(Gpu(0, "GPU")),)),
    Story("retries that back off, each on a new line", "suspect retry-loop",
          thread(Call.SLEEP, timeout_s=30, line=lambda now_s: 1 + now_s // 30), repeated_line="Retrying"),
    Story("a polling loop", "suspect poll-loop", thread(Call.SLEEP, timeout_s=0.25)),
    Story("an hour's sleep", "suspect long-sleep", thread(Call.SLEEP, timeout_s=3600)),
    Story("a slow disk", "suspect io-wait", thread(Call.DISK)),
    Story("a silent server", "suspect remote-wait", thread(Call.READ, SERVER)),
    Story("a prompt", "suspect terminal-wait", thread(Call.READ, Awaited(Thing.TERMINAL, hidden=True))),
    Story("an unknown call", "suspect unseen-wait", thread(Call.UNKNOWN)),
    Story("a peer that works", "suspect busy-peer", BLOCKED, bystander_works=True),
]

STIRRING = [
    Story("a wait inside gRPC", "suspect renewed-wait", thread(timeout_s=0.1, inside="grpc/_common.py:_wait_once")),
    Story("a thread woken every 20 s", "suspect waking-thread", BLOCKED, thread(tid=HELPER, wakes_every_s=20)),
    Story("a thread last woken 40 s ago", "suspect waking-thread",
          BLOCKED, thread(tid=HELPER, runs=lambda now_s: min(now_s, 20))),
    Story("a thread woken once, just now", "suspect waking-thread", BLOCKED, thread(tid=HELPER, wakes_every_s=50)),
    Story("a timer's new thread, caught starting the next", "suspect waking-thread",
          BLOCKED, switch(thread(tid=HELPER, timeout_s=1), 60, thread(tid=HELPER + 1))),
    Story("a timer in another thread", "suspect waking-thread", BLOCKED, thread(tid=HELPER, timeout_s=200)),
    Story("a listener", "suspect open-door", BLOCKED, thread(Call.ACCEPT, LISTENER, tid=HELPER)),
    Story("a signal handler", "suspect alarm", BLOCKED, worker={"handled_signals": ("SIGUSR1",)}),
]

FROZEN = [
    Story("an event that nothing sets", "likely futex", BLOCKED),
    Story("a fence beside an idle GPU", "likely futex-gpu-idle", BLOCKED, gpus=IDLE_GPU),
    Story("a timeout of half an hour", "likely futex", thread(timeout_s=1800)),
    Story("a heartbeat", "likely futex", BLOCKED, thread(Call.SLEEP, tid=HELPER, timeout_s=1, only_beats=True)),
    Story("a thread that started 40 s ago, and blocked", "likely futex",
          BLOCKED, switch(thread(tid=HELPER), 20, thread(Call.READ, tid=HELPER + 1))),
    Story("keep-alives", "likely futex", BLOCKED, worker=receives(9)),
]

# Our own pauses make a thread run, and a look can catch it at any point of its loop.
PAUSED = {"disturbed": True}
MOVING = [
    Story("blocked, and paused at each look", "likely futex", thread(runs=rising), worker=PAUSED),
    Story("a wait that the kernel resumes", "likely futex", thread(runs=rising, wait={"resumed": True})),
    Story("paused, and on the next line", "healthy working", thread(line=switch(1, 60, 2)), worker=PAUSED),
    Story("paused, and in a new native wait", "healthy working", thread(line=None, site=switch(1, 60, 2)),
          worker=PAUSED),
    Story("polling, and paused at each look", "suspect poll-loop", thread(Call.SLEEP, timeout_s=1), worker=PAUSED),
    Story("a sleep that signals interrupt", "waiting timer",
          thread(Call.SLEEP, timeout_s=300, runs=rising, wait={"exact": True})),
    *(
        Story(f"a second timed wait, with no stack read until {first_stack_s} s", "waiting timer",
              switch(thread(timeout_s=28, line=None), 30,
                     thread(timeout_s=90, runs=2, line=switch(None, first_stack_s, 2))))
        for first_stack_s in (30, 35, 60)
    ),
    Story("a poller caught queueing for the GIL", "suspect poll-loop",
          switch(thread(Call.SLEEP, timeout_s=1), 60, thread(timeout_s=0.005))),
    Story("caught running between two polls of a busy GPU", "suspect gpu-busy",
          switch(thread(timeout_s=1), 55, switch(thread(Call.RUNNING), 60, thread(timeout_s=1))), gpus=BUSY_GPU),
    Story("timed GPU waits that end early", "healthy working", thread(Call.GPU, timeout_s=30, wakes_every_s=1),
          gpus=BUSY_GPU),
]

POLLS = thread(Call.SLEEP, timeout_s=1)
ON_A_NEW_LINE = thread(line=2, runs=99)
LOOPS = [
    Story("a loop that collects results", "healthy working", thread(Call.SLEEP, timeout_s=1, mark=advancing)),
    Story("a child's loop that does", "healthy working",
          WAITS_FOR_CHILD, thread(Call.SLEEP, tid=CHILD, timeout_s=1, mark=advancing)),
    Story("a loop that only our pauses push past a blocked write", "likely full-pipe",
          thread(Call.WRITE, Awaited(Thing.PIPE_ROOM, pids=(OUTSIDER,)), mark=advancing), thread(tid=OUTSIDER),
          worker=PAUSED),
    Story("the same loop, with another native stack at its second turn", "suspect waking-thread",
          thread(Call.WRITE, Awaited(Thing.PIPE_ROOM, pids=(OUTSIDER,)), site=switch(1, 60, 2)), thread(tid=OUTSIDER),
          worker=PAUSED),
    Story("a rising count in the output", "healthy working", POLLS, counted_up=True),
    Story("a poller that goes round three hosts", "suspect poll-loop",
          thread(Call.SLEEP, timeout_s=1, mark=lambda now_s: (1, now_s % 3))),
    Story("a poller first caught in another function", "suspect poll-loop",
          thread(Call.SLEEP, timeout_s=1, mark=switch((1, 1), 60, (2, 2)))),
    Story("a hang beside a thread that collects samples", "suspect waking-thread",
          BLOCKED, thread(Call.SLEEP, tid=HELPER, timeout_s=1, mark=advancing)),
    Story("a poller seen once in another wait", "waiting quiet", switch(POLLS, 60, ON_A_NEW_LINE)),
    Story("and then back in its loop", "suspect poll-loop", switch(POLLS, 55, switch(ON_A_NEW_LINE, 60, POLLS))),
    Story("or still in that wait", "healthy working", switch(POLLS, 55, ON_A_NEW_LINE)),
    Story("a poller caught running on one new line after another", "suspect poll-loop",
          switch(POLLS, 55, thread(Call.RUNNING, line=rising, sleeps=rising))),
    Story("a poller whose stack is read in mid-turn twice", "waiting quiet",
          switch(POLLS, 55, thread(Call.SLEEP, timeout_s=1, line=rising, caught_running=True))),
    Story("a spin after a wait", "healthy working", switch(BLOCKED, 60, busy(line=2, novelty=0.0, cpu=0.0))),
    Story("a spin after a poll", "healthy working", switch(POLLS, 55, busy(line=2, novelty=0.0, cpu=0.0))),
    Story("a spin that goes from line to line", "suspect spin", busy(line=rising, novelty=0.0)),
    Story("Pool's worker handler spins", "likely futex",
          BLOCKED, busy(tid=HELPER, changed=150, inside="multiprocessing/pool.py:_handle_workers")),
    *(
        Story(f"a dask client gets {what}", expected, thread(inside="concurrent/futures/_base.py:result"),
              thread(Call.EVENT_LOOP, replace(LOCAL_SERVER, inode=7), tid=HELPER, timeout_s=1,
                     inside="distributed/utils.py:run_loop"),
              thread(tid=OUTSIDER), worker=receives(900, sends))
        for what, sends, expected in [("the reports that it asks for", 1, "suspect waking-thread"),
                                      ("results", 0, "healthy working")]
    ),
]

OUT_OF_PATIENCE = [
    Story("ten minutes beside a waking thread", "likely futex",
          BLOCKED, thread(Call.SLEEP, tid=HELPER, timeout_s=1), quiet_s=PATIENCE_S),
    Story("ten minutes on a socket whose timeout cannot be read", "likely socket",
          thread(Call.READ, LOCAL_SERVER, wait=IN_DOCKER), thread(tid=OUTSIDER), quiet_s=PATIENCE_S),
    Story("ten minutes of polling", "suspect poll-loop", thread(Call.SLEEP, timeout_s=1), quiet_s=PATIENCE_S),
    Story("ten minutes of a token stream", "healthy working", thread(Call.READ, SERVER, wakes_every_s=1),
          worker=receives(9), quiet_s=PATIENCE_S),
]
# fmt: on

STORIES = [
    *MOVING, *HEALTHY, *TOO_EARLY, *PROVEN, *NOT_PROVEN, *MAY_BE_WORKING, *STIRRING, *FROZEN, *USING_A_CPU,
    *LOOPS, *OUT_OF_PATIENCE,
]  # fmt: skip
TABLES = [(rules, "RULES"), (effort, "RULES"), (trails, "MOVED"), (trails, "LOOPS"), (trails, "WAS_WOKEN")]
# The last verdict rule always applies: without it there would be no verdict at all.
ROWS = [
    pytest.param(module, table, row, id=row[1].__name__)
    for module, table in TABLES
    for row in getattr(module, table)
    if row[1] is not rules.is_blocked
]
played = cache(Story.case)


@pytest.fixture(scope="module")
def with_every_rule():
    return {story: outcome(played(story)) for story in STORIES}


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.name)
def test_a_story_has_its_outcome(story):
    case = played(story)
    assert outcome(case) == story.expected
    assert explain(case, diagnose(case)).summary


@pytest.mark.parametrize("cpu", [1.0, 0.03])
def test_a_tight_loop_has_its_registers_read_however_little_cpu_it_gets(cpu):
    case = Story("", "", busy(changed=29, cpu=cpu, in_line=1 - cpu)).case()
    assert effort.account(case).overall is effort.Effort.UNSURE
    assert [each.tid for each in effort.need_registers(case)] == [TEST]


def test_every_verdict_rule_is_named_by_a_finding_and_says_what_it_means():
    assert {diagnose(played(story)).rule for story in STORIES} == {rule.__name__ for _, rule in rules.RULES}
    assert all(rule.__doc__ for _, rule in rules.RULES)


@pytest.mark.parametrize(("module", "table", "row"), ROWS)
def test_no_rule_can_be_removed_unnoticed(module, table, row, with_every_rule, monkeypatch):
    # Only the trails' rules change how a story plays.
    play = Story.case if module is trails else played
    monkeypatch.setattr(module, table, tuple(each for each in getattr(module, table) if each is not row))
    is_noticed = any(outcome(play(story)) != usual for story, usual in with_every_rule.items())
    assert is_noticed, "Add a story that needs this rule, or delete the rule."
