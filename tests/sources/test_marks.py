"""Which turns of a loop change its mark, as py-spy reads it from a thread and the probe from a coroutine."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from harness import linux_only, wait_for

from gputop_tests.probe import marks
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.stacks import pyspy

# TURN stands for the loop's wait.
ADVANCE = {
    "a_range": "for _ in range(9):\n TURN",
    "numbered_prompts": "for n, prompt in enumerate([f'question {n}' for n in range(9)]):\n TURN",
    "a_comprehension": "return [\n TURN\n for _ in range(9)\n]",
    "a_long_list": "sizes = [1.5] * 500\nwhile True:\n sizes.append(1.5)\n TURN",
    "a_long_text": "text = 'x' * 500\nwhile True:\n text += 'x'\n TURN",
    "a_queue": "jobs = collections.deque(range(9))\nwhile jobs:\n jobs.pop()\n TURN",
    "a_place_in_line": "for n in itertools.count():\n reply = {'state': 'queued', 'ahead': 9 - n}\n TURN",
    "new_words": "for n in itertools.count(1):\n stage = 'ab' * n\n TURN",
}
STUCK = {
    "a_counter": "tries, state = 0, 'failed'\nwhile state != 'done':\n tries += 1\n waited = time.time()\n TURN",
    "an_endless_range": "for n in itertools.count():\n message = f'try {n} at {time.time()}'\n TURN",
    "fresh_objects": "while True:\n reply = [object(), 'failed']\n TURN",
    "a_stamped_reply": "for n in itertools.count():\n"
    " reply = {'id': f'a{n}-{n}f', 'at': time.time(), 'ms': time.time_ns() // 10**6, 'state': 'failed'}\n TURN",
}
ONLY_IN_A_THREAD = {"a_countdown": "left = 9\nwhile left:\n left -= 1\n TURN"}


def source(loops, header, turn):
    functions = (f"{header} {name}():\n{textwrap.indent(body, ' ')}\n" for name, body in loops.items())
    return "import collections, itertools, sys, threading, time\n" + "".join(functions).replace("TURN", turn)


@pytest.fixture(scope="module")
def thread_marks(tmp_path_factory):
    """By each loop's name, its marks in three turns."""
    loops = ADVANCE | STUCK | ONLY_IN_A_THREAD
    script = tmp_path_factory.mktemp("marks") / "loops.py"
    driver = f"""
        arrived, released = (threading.Barrier({len(loops) + 1}) for _ in range(2))
        for name in {list(loops)}:
            threading.Thread(target=globals()[name], name=name, daemon=True).start()
        while arrived.wait() + 1 and input("ready\\n"):
            released.wait()
    """
    script.write_text(source(loops, "def", "(arrived.wait(), released.wait())") + textwrap.dedent(driver))

    def read():
        found = {each.name: each.mark for each in pyspy.read_stacks(child.pid, timeout_s=60, with_state=True)}
        return all(found.get(name) for name in loops) and found

    turns = []
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        for answer in ("on", "on", ""):
            child.stdout.readline()
            turns.append(wait_for(read))
            print(answer, file=child.stdin, flush=True)
    return {name: [turn[name] for turn in turns] for name in loops}


@linux_only
@pytest.mark.xdist_group("marks")
@pytest.mark.parametrize("name", ADVANCE | STUCK | ONLY_IN_A_THREAD)
def test_a_threads_mark_changes_only_if_its_loop_advances(thread_marks, name):
    places, signs = map(set, zip(*thread_marks[name], strict=True))
    assert (len(places), len(signs)) == (1, 1 if name in STUCK else 3)


class Turn:
    def __await__(self):
        yield


@pytest.mark.parametrize("is_main", [True, False])
@pytest.mark.parametrize("name", ADVANCE | STUCK)
def test_a_coroutines_mark_changes_only_if_the_tests_loop_advances(name, is_main):
    def chain(link):
        while hasattr(link, "cr_frame"):
            yield link, link.cr_frame
            link = link.cr_await

    scope, seen = {"Turn": Turn}, set()
    exec(source(ADVANCE | STUCK, "async def", "await Turn()"), scope)
    coroutine = scope[name]()
    for _ in range(3):
        coroutine.send(None)
        task = {"name": "Task-1", "is_main": is_main, "frames": [], "awaits": []}
        seen.add(tuple(marks.mark([task], [chain(coroutine)], joined=0)))
    assert len(seen) == (3 if is_main and name in ADVANCE else 1)


@pytest.mark.parametrize(("counts", "signs"), [([9, 8, 7, 6], 4), ([6, 7, 8, 9], 1), ([2, 3, 2, 3, 2, 3], 2)])
def test_a_group_of_tasks_advances_only_as_it_empties(counts, signs):
    assert len(set(map(marks.Dwindling().sign, counts))) == signs


@linux_only
def test_a_waiting_loop_has_a_mark_on_a_python_that_records_no_thread_ids(project):
    python = shutil.which(os.environ.get("OLDEST_PYTHON", "python3.8"))
    if not python or project.call([python, "-V"]).returncode:
        pytest.skip("needs Python 3.8, as OLDEST_PYTHON or python3.8")
    script = project.write("loop.py", source({"collect": ADVANCE["a_long_list"]}, "def", "input('.')") + "collect()")
    pid = project.start([python, script], stdin=subprocess.PIPE).pid
    wait_for(lambda: project.read("log.out") and procfs.state(pid, pid) == "S")
    (stack,) = pyspy.read_stacks(pid, with_state=True)
    assert stack.mark and not stack.running


@pytest.mark.parametrize("file", ["<frozen codecs>", "/usr/lib/python3.10/codecs.py"])
def test_a_spin_that_is_caught_decoding_has_changed_no_variable_on_any_python(file):
    def frame(name, filename):
        return {"name": name, "filename": filename, "line": 1, "locals": [{"name": "line", "addr": 8, "repr": '""'}]}

    own = frame("test_reads", "/project/test_it.py")
    assert pyspy._state(0, [frame("decode", file), own]) == pyspy._state(0, [own])
