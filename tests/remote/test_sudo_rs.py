"""sudo-rs, Ubuntu's sudo since 25.10, words its refusal and its prompt in its own way."""

import os
import pty
import sys

from harness import wait_for

# The words are those of sudo-rs 0.2.5. The real one would need a user with a password.
SUDO = r"""#!/bin/sh
    if [ "$2" = -n ]; then echo 'sudo-rs: interactive authentication is required' >&2; exit 1; fi
    while printf '[sudo: %s] Password: ' "$4" >&2 && read -r password && [ "$password" != right ]; do
        printf '\nsudo: Authentication failed, try again.\n' >&2
    done
    shift 5; exec "$@"
"""
TAKES_THE_TERMINAL = "import os, sys; open(os.ttyname(0), 'w+b', 0); os.execv(sys.argv[1], sys.argv[1:])"


def test_the_password_is_asked_for_until_it_is_right(project, suite):
    project.write("bin/sudo", SUDO).chmod(0o755)
    far_side = f"--exec=env HOME={project.folder} PATH={project.folder}/bin:{project.env['PATH']}"
    command = [sys.executable, "-c", TAKES_THE_TERMINAL, *suite.attach(far_side, "--sudo", suite.start().pid)]
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    with open(ours, "r+b", 0) as terminal, open(theirs):
        project.start(command, stdin=theirs)
        shown = bytearray()
        for prompt, answer in ((b"sudo password on", b"wrong\n"), (b"Wrong password.", b"right\n")):
            wait_for(lambda prompt=prompt: shown.extend(terminal.read(4096) or b"") or prompt in shown, "a prompt")
            terminal.write(answer)
        assert project.first("run_start")["mode"] == "attach"
