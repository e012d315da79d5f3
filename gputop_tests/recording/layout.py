"""The files of a recording."""

EVENTS = "events.jsonl"
# The sample and stack events, thinned out.
SAMPLES = "samples.jsonl"
# The output events. When the newer file is full it replaces the older.
OUTPUT = "output.jsonl"
OLDER_OUTPUT = "output.1.jsonl"
# All that the command printed while the TUI had the terminal.
TERMINAL_LOG = "terminal.log"
EVIDENCE = "evidence"
# The results so far of a run that was cut short, and pytest's own file where ours has replaced it.
JUNIT = "junit.xml"
PYTESTS_JUNIT = "junit-pytest.xml"
# Where recordings go without --out, in the project's folder.
HOME = ".gputop"
