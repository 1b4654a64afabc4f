"""Release states, publishing and rollout."""
