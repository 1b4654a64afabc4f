"""Cases, events and codes, and the parsers for their values."""
