"""Metrics and baselines for the `next-visit` kind."""
