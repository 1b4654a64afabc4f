"""The multimodal network and its training."""
