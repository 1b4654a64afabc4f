"""The next-visit network and its training."""
