"""The protocol-neutral prediction core."""
