import sys

from gputop_tests.cli import main

sys.exit(main())
