"""``gputop-tests demo``."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path

from gputop_tests import demo
from gputop_tests.cli.options import WATCHING, Parser, project_folder
from gputop_tests.cli.run import run
from gputop_tests.cli.streams import wants_tui
from gputop_tests.recording import home
from gputop_tests.recording.writer import default_folder

_HANG_AFTER_S = 6.0


def main(arguments: list[str]) -> int:
    parser = Parser(
        "demo",
        "Watch a bundled suite, run by pytest and xdist, with passing, failing, slow and really hung tests.\n"
        f"It needs no GPU. --hang-after is {_HANG_AFTER_S:g}s here. In the TUI, press d and then k on the red row;\n"
        "headless, the hung test is killed. The exit code is 1, as two tests fail.",
        "gputop-tests demo\ngputop-tests demo --headless --out demo-run",
        WATCHING,
    )
    parser.usage = "%(prog)s [OPTIONS]"
    flags = parser.parse_args(arguments)
    settings = parser.settings(flags, hang_after=_HANG_AFTER_S)
    if not wants_tui(settings) and not settings.readonly:
        settings = parser.settings(flags, hang_after=_HANG_AFTER_S, on_hang="kill")
    disposable, out = settings.out is None, (settings.out or default_folder(project_folder())).absolute()
    settings = settings._replace(
        out=out,
        sysfs=settings.sysfs.absolute(),
        metrics_file=settings.metrics_file and settings.metrics_file.absolute(),
    )
    here = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="gputop-demo-") as folder:
        for name in ("export", "slow", "kernels"):
            shutil.copy(Path(demo.__file__).with_name(f"{name}.py"), Path(folder, f"test_{name}.py"))
        # This makes it a project of its own, so its tests stay out of the user's history.
        Path(folder, "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        os.chdir(folder)
        try:
            return run([sys.executable, "-m", "pytest", "-n4", "--dist=worksteal", "-p", "no:cacheprovider"], settings)
        finally:
            os.chdir(here)
            if (held := home.hold(out, disposable)) is not None:
                os.close(held)
