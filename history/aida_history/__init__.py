"""Postgres: the schema, patients' histories, the prediction log, and loading records."""
