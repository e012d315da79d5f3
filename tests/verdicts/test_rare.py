"""Records the stored cases of the kinds that no other suite gives. Ordinary runs replay those instead."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from gpu_trees import AmdTree
from harness import MONITOR, PYTEST, keep_cases, needs_namespaces

SUITES = Path(__file__).with_name("suites")
KINDS = [
    line[9:].partition("(")[0].replace("_", "-")
    for line in (SUITES / "rare.py").read_text().splitlines()
    if line.startswith("def test_")
]
# In namespaces of its own: a link on which nobody answers, and a /dev that takes plain files.
WORLD = f"""
ip link set lo up && ip link add near type veth peer name far && ip link set far up && ip link set near up
ip address add 192.0.2.1/24 dev near && ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev near
mkdir dev && mount -t tmpfs none dev && mkdir dev/dri dev/shm
for name in null urandom; do touch dev/$name && mount --bind /dev/$name dev/$name; done
mount --rbind dev /dev
{shlex.quote(sys.executable)} outside.py endless_server &
exec "$@"
"""


@needs_namespaces
@pytest.mark.skipif(not os.environ.get("KEEP_CASES"), reason="only runs with KEEP_CASES=1; needs torch and iproute2")
def test_each_rare_kind_is_reached(project):
    shutil.copy(SUITES / "rare.py", project.folder / "test_it.py")
    shutil.copy(SUITES / "outside.py", project.folder)
    AmdTree.build(project.folder / "sysfs", cards=4)
    AmdTree.install(project.folder)
    options = ["--out=out", "--sysfs=sysfs", "--hang-after=4", "--patience=8", "--on-hang=kill", "--on-suspect=kill"]
    run = project.start(["unshare", "-rmn", "sh", "-c", WORLD, "sh", *MONITOR, "run", *options, "--", *PYTEST])
    project.finish(run, timeout_s=300)
    keep_cases(project)
    assert {verdict["kind"] for verdict in project.events("hang", "suspect")} >= set(KINDS)
