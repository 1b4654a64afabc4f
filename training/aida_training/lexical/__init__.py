"""Training the lexical model."""
