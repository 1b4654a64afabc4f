"""Conversion, pretraining, fine-tuning and distillation of a Longformer."""
