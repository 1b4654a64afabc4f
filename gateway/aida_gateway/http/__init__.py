"""The HTTP adapters: CDS Hooks, the console and health checks."""
