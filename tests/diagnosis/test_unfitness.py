"""Which of a shared fixture's processes make a worker retire after an interrupt."""

import pytest
from diagnosis.scripting import CHILD, HELPER, Story, busy, thread

from gputop_tests.diagnosis.policy.ladder import Company, unfitness
from gputop_tests.model.processes import Awaited, Call, Thing

STUCK, IDLE = f"shared process {CHILD} may be stuck too", ""
SERVERS = {
    "in a wait of its own": (STUCK, thread(tid=CHILD, inside="threading.py:wait")),
    "in its GPU's driver": (STUCK, thread(Call.GPU, tid=CHILD)),
    "on a native lock": (STUCK, thread(Call.FUTEX, Awaited(Thing.MUTEX), tid=CHILD, line=None)),
    "spinning": (STUCK, busy("libcuda.so.1:cuCtxSynchronize", tid=CHILD)),
    "waiting for a job": (IDLE, thread(tid=CHILD, inside="queue.py:get")),
    "waiting for a request": (IDLE, thread(Call.EVENT_LOOP, tid=CHILD)),
    "between its timer's ticks": (IDLE, thread(tid=CHILD, timeout_s=1, inside="threading.py:wait")),
    "parked in a native pool": (IDLE, thread(tid=CHILD, line=None)),
    "in a runtime's event thread": (IDLE, thread(Call.GPU, tid=CHILD, line=None, library="libhsa-runtime64.so.1")),
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_shared_process(server):
    why, script = SERVERS[server]
    case = Story(server, "", thread(Call.SLEEP, timeout_s=0.1), script).case()
    assert unfitness(Company(case, shared={CHILD}, awaited=set()), False) == why
    assert unfitness(Company(case, shared=set(), awaited={CHILD}), True) == ""
    assert unfitness(Company(case, shared={CHILD}, awaited={CHILD}), False).endswith("was ended")


@pytest.mark.parametrize(("helper", "why"), [(thread(tid=HELPER), IDLE), (thread(Call.POLL, tid=HELPER), STUCK)])
def test_a_blocked_test_can_wait_for_a_shared_process_only_through_another_thread(helper, why):
    case = Story("", "", thread(), helper, SERVERS["in a wait of its own"][1]).case()
    assert unfitness(Company(case, shared={CHILD}, awaited=set()), False) == why
