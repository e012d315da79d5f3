"""Slow loops under the real monitor, with both kill options."""

import sys
import tempfile

from harness import PYTEST, linux_only, wait_for


@linux_only
def test_loops_that_advance_outlast_the_patience_and_their_twin_is_ended(project):
    project.write(
        "test_it.py",
        """
        import asyncio, itertools, os, time
        def test_collects():
            sizes = []
            while not os.path.exists("gate"):
                sizes.append(1.5)
                time.sleep(0.2)
        def test_prints_its_count():
            for n in itertools.count():
                print(f"shard {n}/9999", flush=True)
                time.sleep(0.2)
                if os.path.exists("gate"):
                    break
        def test_steps_in_a_coroutine():
            async def main():
                for _ in range(9999):
                    await asyncio.sleep(0 if os.path.exists("gate") else 0.2)
            asyncio.run(main())
        def test_gathers_a_queue_of_tasks():
            async def request(turn):
                async with turn:
                    await asyncio.sleep(0 if os.path.exists("gate") else 0.2)
            async def main():
                turn = asyncio.Lock()
                await asyncio.gather(*(request(turn) for _ in range(999)))
            asyncio.run(main())
        def test_polls_a_failed_job():
            for tries in itertools.count():
                reply = {"state": "failed", "at": time.time()}
                time.sleep(0.2)
        """,
    )
    monitor = project.watch(*PYTEST, "-n5", options=["--on-hang=kill", "--on-suspect=kill", "--patience=6"])
    project.first("kill")
    project.write("gate", "")
    assert project.finish(monitor) == 1
    assert {each["test"] for each in project.events("suspect", "hang", "kill")} == {
        "test_it.py::test_polls_a_failed_job"
    }


@linux_only
def test_a_test_that_polls_for_a_lock_anywhere_waits_as_long_as_its_holder_works(project):
    with tempfile.TemporaryDirectory() as elsewhere:
        take = f"fcntl.flock(file := open('{elsewhere}/headers.lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        holds = f"import fcntl, os\n{take}\nopen('held', 'w')\nwhile not os.path.exists('gate'): sum(range(10**6))"
        project.start([sys.executable, "-c", holds], log="holder")
        wait_for((project.folder / "held").exists)
        project.write(
            "test_it.py",
            f"""
            import contextlib, fcntl, time
            def test_waits_its_turn():
                while True:
                    with contextlib.suppress(BlockingIOError):
                        return {take}
                    time.sleep(0.05)
            def test_polls_for_nothing():
                time.sleep(2)
                while True:
                    time.sleep(0.05)
            """,
        )
        monitor = project.watch(*PYTEST, "-n2", options=["--on-suspect=kill", "--patience=10"])
        project.first("kill")
        project.write("gate", "")
        project.finish(monitor)
    assert [each["test"] for each in project.events("kill")] == ["test_it.py::test_polls_for_nothing"]
