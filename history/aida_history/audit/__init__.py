"""The prediction log, the audit log, outcomes and CDS Hooks feedback."""
