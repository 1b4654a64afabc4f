"""Benchmarks, and inputs for perf_analyzer."""
