"""Conversion of HL7 v2 messages to records."""
