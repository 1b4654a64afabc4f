"""Triton configs and the thin steps that Triton's Python backend runs."""
