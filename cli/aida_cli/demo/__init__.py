"""The demo's synthetic cohort."""
