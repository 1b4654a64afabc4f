"""Benchmarks of accuracy, safety and alarms."""
