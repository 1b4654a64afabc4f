"""The steps of a release's Triton ensemble."""
