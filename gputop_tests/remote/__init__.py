"""Watches runs on another host or in a container: the engine works there, and everything that speaks works here."""
