"""A patient's visits as the next-visit network's inputs and targets."""
