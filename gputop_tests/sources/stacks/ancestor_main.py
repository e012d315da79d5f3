"""Starts a program below a line of idle ancestors, each of which reads its descendants' stacks when asked.

It is run as ``python -I -S ancestor_main.py FD,FD,... PROGRAM ARGUMENTS...``, with one socket for each ancestor, and
imports little until the first request. An ancestor leaves when its socket closes, and the program does not notice.
"""

import contextlib
import os
import sys


def main(lines: list[int], program: list[str]) -> None:
    for line in lines:
        # If the limit on processes forbids a fork, start the program with fewer ancestors.
        with contextlib.suppress(OSError):
            if os.fork():
                _stand_by(line)
        os.close(line)
    os.execv(program[0], program)


def _stand_by(line: int) -> None:
    try:
        # Leave the run's session, to avoid its signals, and keep none of its files open.
        os.setsid()
        os.chdir("/")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd, source in enumerate((line, line, nowhere)):
            os.dup2(source, fd)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.write(1, b"%d\n" % os.getpid())
        for request in sys.stdin.buffer:
            _answer(request)
    finally:
        os._exit(0)


def _answer(request: bytes) -> None:
    import json
    import threading

    sys.path[:], arguments = json.loads(request)
    from gputop_tests.sources.stacks.pystack_dump import reply

    replies: list[object] = []
    # When a thread ends, the kernel lets go of whatever it still traces.
    reader = threading.Thread(target=lambda: replies.append(reply(*arguments)))
    reader.start()
    reader.join()
    with open(1, "w", closefd=False) as out:
        print(json.dumps(replies[0]), file=out)


if __name__ == "__main__":
    main([int(fd) for fd in sys.argv[1].split(",")], sys.argv[2:])
