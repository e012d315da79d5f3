"""Makes a recorded hang or crash happen again, with as few tests as it needs."""
