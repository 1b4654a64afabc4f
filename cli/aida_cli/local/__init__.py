"""The private Postgres, Triton and gateway of one `AIDA_HOME`."""
