import signal

import pytest
from harness import Project

# A background job or nohup starts with these ignored, and every process that the tests start would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()
