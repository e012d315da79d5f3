"""Which processes are workers, and which test each one is running."""
