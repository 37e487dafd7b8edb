"""Builds the Python environments of `requirements` and `python` with uv, and shares them between nodes."""
