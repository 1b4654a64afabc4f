"""The prediction core and its gRPC adapter."""
