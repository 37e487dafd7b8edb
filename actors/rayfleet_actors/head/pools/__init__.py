"""Places that take actions but do their own placement."""
