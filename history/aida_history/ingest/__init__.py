"""Loading converted records into the append-only store."""
