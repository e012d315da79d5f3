"""Nightly recordings written straight from events, in which time passes as it does in a run."""

import json

from gputop_tests import cli
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.stacks import Frame, StackGroup

FIRST_NIGHT, DAY_S = 1_767_232_800.0, 86_400
FENCE = Frame("wait", "models/device.py", 41, own=True, source="fence.wait()")


class Night:
    """Night 0 is 2026-01-01. Each method adds what the engine records for one thing that a test does."""

    def __init__(self, number, host="runner-1", **packages):
        self.now = FIRST_NIGHT + number * DAY_S
        self.events, self.samples = [], []
        self.add(ev.RunStart(command=("pytest",), pid=100, host=host, cwd="/src"))
        self.add(ev.Environment(facts={"packages": {name.replace("_", "-"): v for name, v in packages.items()}}))

    def add(self, *events):
        for event in events:
            event.time = self.now
            self.events.append(event)
        return self

    def wait(self, seconds, test=None, holders=None, busy_pct=0):
        """``holders`` has each worker's GPUs, which are sampled every 10 s."""
        for step in range(1, int(seconds // 10) + 1) if holders else ():
            rows = [
                ev.WorkerSample(worker, "working", "call", test, 10.0 * step, gpus=gpus)
                for worker, gpus in holders.items()
            ]
            gpus = tuple(Gpu(index, "W7900", busy_pct) for index in sorted(set().union(*holders.values())))
            self.samples.append(ev.Sample(time=self.now + 10 * step, workers=tuple(rows), gpus=gpus))
        self.now += seconds
        return self

    def start(self, test, *workers):
        return self.add(*(ev.TestStart(worker=worker, test=test) for worker in workers or ["main"]))

    def end(self, test, outcome, *workers, took_s=1.0):
        ends = (ev.TestEnd(worker=w, test=test, outcome=outcome, duration_s=took_s) for w in workers or ["main"])
        return self.add(*ends)

    def ran(self, test, took_s=1.0, outcome="passed", gpus=(), busy_pct=90):
        self.start(test).wait(took_s, test, gpus and {"main": gpus}, busy_pct)
        return self.end(test, outcome, took_s=took_s)

    def verdict(self, test, kind=ev.Hang, worker="main", place=FENCE, inner=(), gpus=(), phase="call"):
        fields = {"id": len(self.events), "pid": 101, "kind": "futex", "quiet_s": 60.0, "phase": phase, "place": place}
        fields |= {"confidence": "likely"} if kind is ev.Hang else {}
        fields["stacks"] = (StackGroup((worker,), (*inner, place)),) if place else ()
        fields["gpus"] = tuple(Gpu(index, "W7900", 0) for index in gpus)
        return self.add(kind(worker=worker, test=test, summary="It is in a futex wait with no timeout.", **fields))

    def clear(self):
        return self.add(ev.Cleared(id=next(e.id for e in reversed(self.events) if isinstance(e, ev.Verdict))))

    def kill(self, test, reason, worker="main"):
        return self.add(ev.Kill(worker=worker, test=test, pids=(101,), reason=reason)).end(test, "failed", worker)

    def hung(self, test, took_s=70, gpus=(), **verdict):
        self.start(test).wait(took_s, test, gpus and {"main": gpus})
        return self.verdict(test, gpus=gpus, **verdict).kill(test, "hang")

    def crash(self, test, worker="main", place=None):
        crash = ev.Crash(worker=worker, pid=101, test=test, signal=11, summary="It died by SIGSEGV.", place=place)
        return self.add(crash).end(test, "failed", worker)

    def write(self, folder, ends=True):
        folder.mkdir(parents=True)
        ending = [ev.RunEnd(time=self.now, exit_code=0)] if ends else []
        (folder / "events.jsonl").write_bytes(b"".join(map(codec.encode, self.events + ending)))
        (folder / "samples.jsonl").write_bytes(b"".join(map(codec.encode, self.samples)))
        return folder


def write_all(folder, nights):
    return [night.write(folder / str(number)) for number, night in enumerate(nights)]


def trends_json(capsys, *arguments):
    capsys.readouterr()
    assert cli.main(["trends", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def counts(found):
    """Each test's runs, hangs, crashes, timeouts and failures, worst first."""
    names = ("runs", "hangs", "crashes", "timeouts", "failures")
    return {row["test"]: tuple(row[name] for name in names) for row in found["tests"]}
