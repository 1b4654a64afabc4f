"""Labelled cases for training and evaluation, from the store or from tables."""
