"""Commands that call the gateway. They need only the SDK's dependencies."""
