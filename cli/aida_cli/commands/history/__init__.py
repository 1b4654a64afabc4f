"""Commands that load and maintain the history store."""
