"""Observations, events and state. This package imports no other part of gputop-tests."""
