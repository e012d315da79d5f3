"""Watches runs on another host or in a container.

The engine runs there, on the "far side". The TUI, the alerts and the recording are here, on the "near side".
"""
