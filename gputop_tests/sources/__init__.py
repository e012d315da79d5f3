"""Read processes, waits, stacks, GPUs, logs and runners, and return frozen observations."""
