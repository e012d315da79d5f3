"""Stacks from py-spy, from the probe's faulthandler, and from native debuggers."""
