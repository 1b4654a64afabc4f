"""Conversion of FHIR R4 resources to records."""
