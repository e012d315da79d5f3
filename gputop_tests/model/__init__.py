"""Observations, events and state. Imports nothing else of ours."""
