"""Lab units and bins."""
