"""Waits beside an alarm. They run apart, since the handler that they leave casts doubt on later waits."""

import signal
import threading

from outside import SLOW_S


def test_alarm_ends_a_pause():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(SLOW_S)
    signal.pause()


def test_alarm_sets_the_event():
    done = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: done.set())
    signal.setitimer(signal.ITIMER_REAL, SLOW_S)
    assert done.wait()
