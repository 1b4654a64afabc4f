"""Lookup, timeline, merging, erasure and pruning of stored patients."""
