from harness import PYTEST, linux_only, wait_for

SERVER = """
    import multiprocessing, socket, threading

    def engine(requests):
        while True:
            if requests.recv() == b"long":
                threading.Event().wait()
            requests.send(b"done")

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=engine, args=[theirs], daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            client = listener.accept()[0]
            ours.send(client.recv(99))
            client.send(ours.recv())
"""
TESTS = """
    import os, signal, socket, subprocess, sys, pytest

    @pytest.fixture(scope="session")
    def port():
        server = subprocess.Popen([sys.executable, "server.py"], stdout=subprocess.PIPE, start_new_session=True)
        yield int(server.stdout.readline())
        os.killpg(server.pid, signal.SIGKILL)

    @pytest.mark.parametrize("prompt", ["long", "short"])
    def test_it(port, prompt):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.send(prompt.encode())
            assert client.recv(99) == b"done"
"""


@linux_only
def test_a_wedged_engine_is_named_and_the_next_test_gets_a_new_server(project):
    project.write("server.py", SERVER)
    project.write("test_it.py", TESTS)
    run = project.watch(*PYTEST, "--junitxml=junit.xml", options=["--on-hang=kill", "--patience=4"])
    assert project.finish(run) == 1
    assert "server.py:7" in project.events("hang")[-1]["summary"]
    assert project.junit() == [("test_it[long]", "failure"), ("test_it[short]", "passed")]
    wait_for(lambda: not project.survivors(), project.survivors)
