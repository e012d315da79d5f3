"""This side's copy of a run, fed with what a far side might send."""

import json

import pytest

from gputop_tests.engine.local_feed import LocalFeed
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.stacks import Frame
from gputop_tests.remote import runs, wire
from gputop_tests.remote.mirror import Mirror


class FarSide:
    def __init__(self, folder):
        self.folder, self.sent = folder, []
        self.alerts = LocalFeed("alerts", print)
        self.host = runs.HostRuns("runner", runs.Outlets(self._mirror, console=None), self.sent.append)

    def _mirror(self, start):
        mirror = Mirror(self.folder / f"out-{start.pid}", readonly=False)
        mirror.alerts.append(self.alerts)
        return mirror

    def connect(self, *events, identity="7@1.00"):
        self.host.disconnected("lost")
        self.host.connected()
        self.say("run", wire.RunInfo(identity, joined_at=150))
        self.tell(*events)

    def say(self, kind, body):
        for message in wire.Unpacker().feed(wire.pack(kind, body, 1)):
            self.host.take(message)

    def tell(self, *events):
        for event in events:
            self.say("event", codec.encode(event))
        self.host.tend()

    def recorded(self, *types):
        lines = map(json.loads, (self.folder / "out-7/events.jsonl").read_text().splitlines())
        return [line for line in lines if not types or line["type"] in types]

    def story(self):
        return " ".join(line["type"] for line in self.recorded())


@pytest.fixture
def far(tmp_path):
    far = FarSide(tmp_path)
    yield far
    far.host.close()


def found(at, test="t::a", pid=8):
    return [
        ev.RunStart(time=at, command=("pytest",), pid=7, host="h", hang_after_s=10, out="/there"),
        ev.WorkerStart(time=at + 0.1, worker="gw0", pid=pid),
        ev.TestStart(time=at + 0.2, worker="gw0", test=test),
    ]


STUCK = {"worker": "gw0", "pid": 8, "phase": "call", "kind": "futex", "quiet_s": 10, "summary": "Stuck."}


def hang(at, number=1, test="t::a", evidence=None):
    return ev.Hang(time=at, id=number, test=test, confidence="likely", evidence=evidence, **STUCK)


def suspect(at, place=None):
    return ev.Suspect(time=at, id=1, test="t::a", evidence=None, place=place, **STUCK)


def sample(at):
    return ev.Sample(time=at, workers=(ev.WorkerSample("gw0", "working", "call"),))


def test_a_hang_that_a_new_engine_finds_again_is_reported_once_and_can_clear(far):
    far.connect(*found(100), hang(110, number=4))
    far.connect(*found(200), sample(201))
    assert far.host.live[0].mirror.state.workers["gw0"].sample.status == "hang"
    far.tell(hang(210), sample(300))
    assert far.story() == "run_start worker_start test_start hang"
    far.tell(ev.Cleared(time=301, id=1), ev.RunEnd(time=302, exit_code=None))
    assert far.recorded("cleared")[0]["id"] == far.recorded("hang")[0]["id"]
    assert not far.host.saw_lasting_hang


def test_a_hang_reached_at_the_patience_stays_open_while_a_new_engine_only_suspects_it(far):
    far.connect(*found(100), hang(200))
    far.connect(*found(300), suspect(310), sample(390))
    assert far.host.live[0].mirror.state.workers["gw0"].sample.status == "hang"
    far.tell(ev.Cleared(time=400, id=1), hang(400.1, number=2), sample(401))
    assert far.story() == "run_start worker_start test_start hang"


def test_such_a_hang_clears_when_the_suspect_recovers(far):
    far.connect(*found(100), hang(200))
    far.connect(*found(300), suspect(310), ev.Cleared(time=340, id=1), sample(341))
    assert far.story() == "run_start worker_start test_start hang cleared"


def test_a_suspect_at_another_line_replaces_the_hang(far):
    far.connect(*found(100), hang(200))
    far.connect(*found(300), suspect(310, Frame("a", "t.py", 9)))
    assert far.story() == "run_start worker_start test_start hang cleared suspect"


def test_an_owners_story_goes_on_where_it_broke_off(far):
    far.connect(*found(100), hang(110))
    kill = ev.Kill(time=120, worker="gw0", test="t::a", pids=(8,), reason="hang")
    far.connect(*found(100), hang(110), kill, ev.RunEnd(time=130, exit_code=1))
    assert far.story() == "run_start worker_start test_start hang kill run_end"
    assert far.host.saw_lasting_hang


@pytest.mark.parametrize(("identity", "count"), [("7", 1), ("7@9.00", 2)])
def test_a_run_that_ends_during_the_reconnection_is_the_same_and_a_reused_pid_is_not(far, identity, count):
    far.connect(*found(100))
    far.connect(*found(200), identity=identity)
    assert far.host.found == count


def test_of_an_owners_history_only_the_open_verdict_is_alerted(far):
    far.connect(*found(100), hang(110), ev.Cleared(time=111, id=1), hang(140, 2), sample(151))
    assert [(event.type, event.time) for event in far.alerts.poll()] == [
        ("run_start", 100),
        ("hang", 140),
        ("sample", 151),
    ]


def test_a_worker_that_moved_on_unseen_loses_its_verdict_and_may_get_another(far):
    far.connect(*found(100), hang(110))
    far.connect(*found(200, test="t::b"), hang(210, test="t::b"))
    assert far.story() == "run_start worker_start test_start hang cleared test_start hang"
    assert [each["id"] for each in far.recorded("hang", "cleared")] == [1, 1, 2]


def test_a_verdict_that_the_new_engine_does_not_reach_is_withdrawn(far):
    far.connect(*found(100), hang(110))
    far.connect(*found(200), sample(215))
    assert not far.recorded("cleared")
    far.tell(sample(230))
    assert far.recorded("cleared")


def test_workers_that_went_away_unseen_are_ended(far):
    far.connect(*found(100), ev.WorkerStart(time=101, worker="gw1", pid=9))
    far.connect(*found(200, pid=10), sample(215))
    assert [each["worker"] for each in far.recorded("worker_end")] == ["gw0", "gw1"]
    assert far.host.live[0].mirror.state.workers["gw0"].start.pid == 10


def test_a_run_that_is_not_found_again_has_ended(far, monkeypatch):
    far.connect(*found(100))
    monkeypatch.setattr(runs, "FIND_AGAIN_S", -1)
    far.host.disconnected("lost")
    far.tell()
    assert far.host.live
    far.host.connected()
    far.tell()
    assert far.story().endswith("warning run_end")


def test_a_kill_is_not_saved_up_while_the_link_is_down(far):
    far.connect(*found(100))
    (feed,) = far.host.feeds
    far.host.disconnected("lost")
    feed.send(Command("kill", "gw0", "t::a"))
    far.connect(*found(200))
    assert far.sent == []
    assert far.recorded("warning")[0]["kind"] == "refused"
    feed.send(Command("dump", "gw0"))
    assert len(far.sent) == 1


@pytest.mark.parametrize("name", ["../escaped.txt", "{folder}/escaped.txt", "events.jsonl", "evidence/1-../x-hang.txt"])
def test_evidence_stays_plain_and_inside_the_recording(far, name):
    name = name.format(folder=far.folder)
    far.connect(*found(100))
    far.say("evidence", wire.Evidence(name, "stack\x1b]0;title\x07\x1b[2J"))
    far.tell(hang(110, evidence=name), hang(120, 2, evidence="../never-sent.txt"))
    files = {str(path.relative_to(far.folder)) for path in far.folder.rglob("*") if path.is_file()}
    assert files == {"out-7/events.jsonl", "out-7/evidence/001-remote-evidence.txt"}
    assert [each["evidence"] for each in far.recorded("hang")] == ["evidence/001-remote-evidence.txt", None]
    assert (far.folder / "out-7/evidence/001-remote-evidence.txt").read_text() == "stack"
    assert far.recorded("run_start")[0]["out"] == str(far.folder / "out-7")
