"""The Triton client, the server pool and the ensemble definitions."""
