"""Rendering a case as text, tokens and n-grams."""
