"""A knowledge base of diseases and findings, and reasoning with it."""
