"""Conversion of CDA documents to records."""
