"""CSV, .xlsx, JSON Lines and Parquet tables, and their mapping to records."""
