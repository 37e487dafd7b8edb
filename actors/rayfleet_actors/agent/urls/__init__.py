"""Fetches inputs and code that are given by URL. It loads an HTTP client, so it is imported late."""
