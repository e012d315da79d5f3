"""Starts a command and sees it to its end: the keeper, the relay of its output, and injecting the probe."""
