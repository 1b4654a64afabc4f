"""Benchmarks of the gateway, the history store and the command."""
