"""Pure functions from observations and time to verdicts. No I/O and no clock."""
