"""The CDS Hooks service that EHRs call."""
