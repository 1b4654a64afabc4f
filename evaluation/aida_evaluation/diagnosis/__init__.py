"""Metrics and the model card for the kinds that answer Predict."""
