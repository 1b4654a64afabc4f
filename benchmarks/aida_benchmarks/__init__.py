"""Side-by-side benchmarks, run with `aida bench`."""
