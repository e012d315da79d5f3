from gputop_tests.logformats import julia


def test_lines_that_follow_a_workers_death_without_a_newline():
    assert julia.relayed("Worker 4 terminated.      From worker 3:\tstill here") == (3, "still here")
    assert julia.row("Worker 4 terminated.device/fence (4) |   failed at 10:01").test == "device/fence"
