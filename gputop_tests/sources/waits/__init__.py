"""What each thread of a quiet family is blocked in, and who could end that wait. Nothing here pauses a process."""
