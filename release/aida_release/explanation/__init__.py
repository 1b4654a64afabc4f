"""Attribution of an answer to sentences and events."""
