"""The Longformer in PyTorch, for training, export and GPU serving. Only this imports torch."""
