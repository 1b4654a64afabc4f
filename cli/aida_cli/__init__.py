"""The `aida` command, and the local Postgres and Triton that it starts."""
