"""The training plan: splits, classes and fitted preprocessing."""
