"""The command's entry point."""

import os
import sys


def main() -> int:
    # PYTHONPATH and the current folder are the tests'. What is there must not shadow our own modules.
    theirs = {os.path.abspath(each) for each in [*os.environ.get("PYTHONPATH", "").split(os.pathsep), ""]}
    sys.path.sort(key=lambda each: os.path.abspath(each) in theirs)
    from gputop_tests import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
