"""Connections, migrations, and the tables of release states and embeddings."""
