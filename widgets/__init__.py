"""Textual widgets: they render state and post messages."""
