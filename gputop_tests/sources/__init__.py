"""Read the world and return frozen observations."""
