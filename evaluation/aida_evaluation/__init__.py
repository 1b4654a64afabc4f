"""Metrics of a served release."""
