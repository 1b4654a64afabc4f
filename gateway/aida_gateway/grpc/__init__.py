"""The gRPC adapters."""
