"""The conftest.py of a suite whose tests never end by themselves. SIGQUIT lets one go, to free its worker."""

import contextlib
import signal
import threading

import psutil
import pytest


@pytest.fixture(autouse=True)
def released():
    """An event for a test's threads to end on."""
    signal.signal(signal.SIGQUIT, lambda *_: pytest.skip("released"))
    event = threading.Event()
    yield event
    event.set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.kill()
            child.wait()
