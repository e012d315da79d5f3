"""The command's parent: a small program of its own, so that the run does not depend on the monitor.

It adopts and reaps the run's orphans, passes signals on, and holds the run's output open. If the monitor is
killed, it takes over copying that output, and the run finishes unwatched. If the keeper is killed, the monitor takes
its place.

It is run as a script with ``python -I -S``, and imports as little as it can.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_RELAYED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Sent on the control socket, where any other byte is a signal for the command.
DONE = 0


def main(control: int) -> None:
    with open(control, "rb", buffering=0, closefd=False) as orders:
        command, environment, streams, own_terminal, folder = marshal.load(orders)
    for fd in (control, *(fd for stream in streams for fd in stream[:2])):
        os.set_inheritable(fd, False)
    adopt_orphans()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    received: dict[int, float] = {}
    for number in (*_RELAYED, signal.SIGCHLD):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _frame: received.update({number: time.monotonic()}))
    child = _start(command, environment, streams, own_terminal, control)
    # Maps each stream's read end to the descriptor that the command would have written to without us.
    outputs = {reader: 1 if 1 in targets else 2 for reader, _, targets in streams}
    running, watched = True, True
    while watched or outputs:
        ready = select.select([woken, *([control] if watched else outputs)], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
        running &= not _reap(child, control)
        if watched and control in ready:
            order = _read(control)
            for wanted in order if running else ():
                _forward(wanted, child, own_terminal, received)
            watched = bool(order) and DONE not in order
            if DONE in order:
                _let_go()
        elif not watched:
            _copy(outputs, ready)
    while running and folder:
        os.read(woken, 4096)
        running = not _reap(child, control)
    if folder and os.path.isdir(folder):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _start(
    command: list[str],
    environment: dict[str, str],
    streams: list[tuple[int, int, list[int]]],
    own_terminal: bool,
    control: int,
) -> int:
    failure, report = os.pipe()
    keeper, child = os.getpid(), os.fork()
    if child == 0:
        try:
            # The child reports both pids, because the command's first act may be to kill its parent.
            os.write(control, b"%d %d\n" % (keeper, os.getpid()))
            # Python ignores these two signals, and the command would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            for _, writer, targets in streams:
                for target in targets:
                    os.dup2(writer, target)
            if own_terminal:
                import fcntl
                import termios

                os.setsid()
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            _execute(command, environment)
        except OSError as error:
            os.write(report, b"%d" % (error.errno or errno.EINVAL))
        finally:
            os._exit(127)
    for fd in (report, *(writer for _, writer, _ in streams)):
        os.close(fd)
    os.write(control, b"%d\n" % int(os.read(failure, 16) or 0))
    os.close(failure)
    return child


def _execute(command: list[str], environment: dict[str, str]) -> None:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which a shell would run.
    os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *command], environment)


def _reap(child: int, control: int) -> bool:
    """Reap all dead children. If the command is one, send its exit code to the monitor and return True."""
    ended = False
    with contextlib.suppress(ChildProcessError):
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            if dead[0] == child:
                ended = True
                with contextlib.suppress(OSError):
                    os.write(control, b"%d\n" % os.waitstatus_to_exitcode(dead[1]))
    return ended


def _forward(number: int, child: int, own_terminal: bool, received: dict[int, float]) -> None:
    """Pass a signal from the monitor on to the command, unless the command has had it already.

    If the keeper got the signal too, it went to the whole process group, and a second SIGINT would cut clean-up short.
    """
    # The kernel signals a group's members one after another, so our own copy may still be on its way.
    time.sleep(0.02)
    with contextlib.suppress(OSError):
        if number != DONE and own_terminal and number != signal.SIGTERM:
            os.killpg(child, number)
        elif number != DONE and (own_terminal or time.monotonic() - received.pop(number, -60.0) > 5):
            os.kill(child, number)


def _let_go() -> None:
    """Release the standard streams once the run is over, so that no reader has to wait for the run's daemons."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nowhere, fd)


def _copy(outputs: dict[int, int], ready: list[int]) -> None:
    for reader in [each for each in ready if each in outputs]:
        data = _read(reader)
        if not data:
            del outputs[reader]
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(outputs[reader], data) :]


def _read(fd: int) -> bytes:
    """Read a chunk, or nothing at the end of the stream. A terminal reports its end as an error."""
    try:
        return os.read(fd, 1 << 16)
    except OSError:
        return b""


if __name__ == "__main__":
    main(int(sys.argv[1]))
