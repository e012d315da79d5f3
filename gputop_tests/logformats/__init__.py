"""Runners' lines, stack dumps and crash signatures, for live output and saved logs alike."""
