import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputop_tests.sources.host import environment


def test_the_first_copy_of_a_package_on_the_path_wins(tmp_path):
    for name in ("a/Iree_Base.Runtime-3.2.0rc1.dist-info", "b/iree_base_runtime-1.dist-info", "b/old-2-py3.9.egg-info"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "b/checkout.egg-info").mkdir()
    (tmp_path / "b/checkout.egg-info/PKG-INFO").write_text("Metadata-Version: 2.1\nVersion: 0.3.dev1\n")
    found = environment.packages([f"{tmp_path}/a", "/nonexistent", "\0", f"{tmp_path}/b"])
    assert found == {"iree-base-runtime": "3.2.0rc1", "old": "2", "checkout": "0.3.dev1"}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_the_one_that_git_names(tmp_path):
    def git(*words, folder=tmp_path / "main"):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false", *words]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()

    git("init", "main", folder=tmp_path)
    assert environment.git_commit(f"{tmp_path}/main") is None
    for step in (["commit", "--allow-empty", "-m1"], ["pack-refs", "--all"], ["checkout", "--detach"]):
        git(*step)
        assert environment.git_commit(f"{tmp_path}/main/tests") == git("rev-parse", "HEAD")
    git("worktree", "add", "../other")
    git("commit", "--allow-empty", "-m2", folder=tmp_path / "other")
    assert environment.git_commit(f"{tmp_path}/other") == git("rev-parse", "HEAD", folder=tmp_path / "other")


def test_gpu_libraries_among_the_mapped_files():
    paths = [
        "/opt/rocm 6/lib/libamdhip64.so.6.2.60204 (deleted)",
        "/usr/lib/libcuda.so.550.54.15",
        "/usr/lib/libcurl.so.4.8.0",
        "/job/7/lib/python3.11/site-packages/nvidia/nccl/lib/libnccl.so.2",
    ]
    maps = "".join(f"7f00-7f01 r-xp 00000000 08:01 42    {path}\n" for path in paths)
    assert environment.gpu_libraries(0, environment.libraries_in_maps(maps)) == {
        "libamdhip64": {"6.2.60204 in /opt/rocm 6/lib"},
        "libcuda": {"550.54.15 in /usr/lib"},
        "libnccl": {"2 in nvidia/nccl/lib"},
    }


@given(st.lists(st.text(max_size=5) | st.sampled_from(["/", "libcuda", ".so", ".1", "\n", "x" * 400])).map("".join))
def test_any_maps_file_is_survived(maps):
    found = environment.gpu_libraries(0, environment.libraries_in_maps(maps))
    assert all(len(copy) <= environment.MAX_VALUE_CHARACTERS for copies in found.values() for copy in copies)
