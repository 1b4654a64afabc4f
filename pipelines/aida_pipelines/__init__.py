"""Training and evaluation as functions of typed options."""
