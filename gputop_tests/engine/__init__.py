"""The loop that watches one run, and the only code that touches its processes."""
