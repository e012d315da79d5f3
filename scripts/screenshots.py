"""Makes the pictures in screenshots/ from real runs in tmux. It takes about five minutes.

    python scripts/screenshots.py [FOLDER]

It needs tmux, rsvg-convert, the Fira Code font, torch and the dev extra. The tests, the hangs and the monitor
are real. The GPUs are stand-in sysfs files, whose load the tests write.
"""

from __future__ import annotations

import contextlib
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from terminal_picture import save_png

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPOSITORY / "tests"))

from gpu_trees import AmdTree  # noqa: E402
from harness import Project  # noqa: E402
from tmux_window import TmuxWindow  # noqa: E402

PICTURES = Path(sys.argv[1]) if len(sys.argv) > 1 else REPOSITORY / "screenshots"


@contextlib.contextmanager
def project_window(size: tuple[int, int], cards: int, partitions: int = 1) -> Iterator[TmuxWindow]:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        shutil.copytree(Path(__file__).with_name("screenshot_suite"), folder, dirs_exist_ok=True)
        if cards:
            AmdTree.build(project.folder / "sysfs", cards, partitions)
            AmdTree.install(folder)
        env = project.env | {"GPUTOP_SYSFS": "sysfs", "GPUTOP_OUT": ".gputop/nightly", "PYTEST_ADDOPTS": "-q tests"}
        with contextlib.closing(project), contextlib.closing(TmuxWindow(folder, env, size)) as window:
            yield window


def take(window: TmuxWindow, name: str, *words: str) -> None:
    window.shows(*words, timeout_s=240)
    # For a sample or two, and the native stacks.
    time.sleep(2.5)
    for private in (socket.gethostname(), tempfile.gettempdir(), sys.prefix, str(REPOSITORY)):
        if len(private) > 3 and private in window.text():
            raise SystemExit(f"{name} would show {private}:\n{window.text()}")
    save_png(window.text("-e", "-N"), PICTURES / f"{name}.png", zoom=1 if name == "64-gpus" else 2)
    print(PICTURES / f"{name}.png")


def four_gpus() -> None:
    with project_window((140, 42), cards=4) as window:
        window.run("gputop-tests", "run", "--", "pytest", "-n4", "--timeout=600")
        take(window, "main", "likely hang: ")
        window.keys("2")
        take(window, "timeline", "What ran before")
        window.keys("d")
        take(window, "diagnosis", "dumped")
        window.keys("1")
        window.resize(80, 24)
        take(window, "80x24", "likely hang: ")
        window.resize(140, 42)
        window.keys("k")
        window.shows("Killed")
        window.keys("q")
        window.shows("still going")
        window.keys("s")
        window.shows("exit=2")
        window.run("gputop-tests", "replay", ".gputop/nightly")
        window.shows("go to incident")
        window.keys("T", "i")
        take(window, "replay-light", "likely hang: ")


def sixty_four_gpus() -> None:
    with project_window((200, 60), cards=8, partitions=8) as window:
        window.run("gputop-tests", "run", "--hang-after=20", "--", "pytest", "-n24", "--timeout=600")
        take(window, "64-gpus", "likely hang: ")


def stuck_job() -> None:
    with project_window((140, 42), cards=0) as window:
        launch = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
        pytest = ["-m", "pytest", "--noconftest", "distributed"]
        window.run(
            "env",
            "PYTEST_ADDOPTS=-q",
            "GLOO_SOCKET_IFNAME=lo",
            "OMP_NUM_THREADS=1",
            "gputop-tests",
            "run",
            "--hang-after=20",
            "--",
            *launch,
            *pytest,
        )
        take(window, "stuck-job", "LIKELY HANG", "culprit")
        window.resize(80, 24)
        take(window, "stuck-job-80x24", "culprit")


if __name__ == "__main__":
    four_gpus()
    sixty_four_gpus()
    stuck_job()
