"""Serving the `bayesian` kind."""
