"""Learning a knowledge base from labelled cases."""
