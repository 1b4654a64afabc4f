"""The web console for monitoring the service."""
