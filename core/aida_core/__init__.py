"""The error tree, and the few helpers that every layer needs."""
