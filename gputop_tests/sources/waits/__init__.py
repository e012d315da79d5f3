"""What each thread of a quiet family is blocked in, and who could end that wait. Only turns.py stops a thread."""
