"""Metrics for the `bayesian` kind."""
