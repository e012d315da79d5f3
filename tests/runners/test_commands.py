from harness import linux_only, wait_for
from outside_runs import watch

pytestmark = linux_only


def test_the_verdict_on_a_script_names_its_stuck_step(project):
    project.write("job.sh", "mkfifo results\ntouch ready\nsort results\necho done\n")
    # Any process could still open the FIFO, so the hang is called only when the patience is up.
    _, finish = watch(project, "attach", ["sh", "job.sh"], "ready", ["--on-hang=kill", "--patience=6"])
    assert finish() != 0
    assert "done" not in project.read("log.out")
    assert "sort results" in project.first("hang")["summary"]
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_shell_loop_that_only_repeats_itself_is_a_suspect(project):
    project.write("job.sh", 'until test -e lease; do echo "$(date) waiting for a lease"; sleep 1; done\n')
    monitor = project.watch("sh", "job.sh", options=["--on-hang=kill"], hang_after=4)
    verdict = project.first("hang", "suspect")
    assert (verdict["type"], verdict["kind"]) == ("suspect", "retry-loop")
    assert "waiting for a lease" in verdict["summary"]
    project.write("lease", "")
    assert project.finish(monitor) == 0
