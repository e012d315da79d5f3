import contextlib
import os

from harness import linux_only

from gputop_tests.sources.waits.holders import Holders


@linux_only
def test_only_files_named_like_locks_count_as_lock_files(tmp_path):
    locks = {"build.lock", "LOCK", "db.lck", "lockfile"}
    with contextlib.ExitStack() as files:
        for name in locks | {"kv_blocks.bin", "clock.log"}:
            files.enter_context(open(tmp_path / name, "w"))
        found = {path: pids for path, pids in Holders().lock_files().items() if path.startswith(f"{tmp_path}/")}
    assert found == {str(tmp_path / name): (os.getpid(),) for name in locks}
