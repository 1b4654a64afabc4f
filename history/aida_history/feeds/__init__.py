"""Keeping the history current: Kafka, MLLP, and documents that are pushed."""
