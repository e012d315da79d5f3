from harness import wait_for

from gputop_tests.engine import background
from gputop_tests.engine.journal import Journal


def test_a_held_pool_starts_urgent_jobs_at_once_and_the_others_in_the_end(monkeypatch):
    journal, done = Journal(None), []
    pool = background.Pool("jobs", journal, width=2, patience_s=60, give_up_s=60)
    pool.is_held = lambda: True
    monkeypatch.setattr(background, "_LONGEST_HOLD_S", 0)
    pool.submit(lambda: "overdue", done.append)
    monkeypatch.setattr(background, "_LONGEST_HOLD_S", 600)
    pool.submit(lambda: "held", done.append)
    pool.submit(lambda: "urgent", done.append, urgent=True)
    wait_for(lambda: journal.serve(0.05) or len(done) >= 2)
    assert sorted(done) == ["overdue", "urgent"]
    pool.is_held = lambda: False
    pool.pump()
    wait_for(lambda: journal.serve(0.05) or done[2:] == ["held"])
