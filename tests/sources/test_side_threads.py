import itertools
import threading

from harness import wait_for

from gputop_tests.sources.proc.side_threads import Background


def test_a_background_reader_ends_once_it_is_dropped():
    reader = Background(threading.current_thread() for _ in itertools.count())
    thread = wait_for(lambda: reader.latest)
    assert not reader.done
    reader = None
    wait_for(lambda: not thread.is_alive(), "the thread to end")


def test_a_single_reading_is_waited_for_and_kept():
    reader = Background.once(lambda: "name", wait_s=60)
    assert (reader.done, reader.latest) == (True, "name")
