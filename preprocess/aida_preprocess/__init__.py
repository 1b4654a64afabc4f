"""Conversion of a patient's record to model inputs, shared by training and serving."""
