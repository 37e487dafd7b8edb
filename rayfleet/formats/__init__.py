"""Reads the files on a user's machine: YAML, JSON, CSV and connection records."""
