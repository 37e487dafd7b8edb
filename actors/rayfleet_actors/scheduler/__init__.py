"""Keeps an entry point at the path by which other releases call it."""
