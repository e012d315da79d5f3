"""Runs that someone else started: finding them, ownership, the control socket and one-off dumps."""
