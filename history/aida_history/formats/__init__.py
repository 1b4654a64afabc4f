"""Converters from source formats to records."""
