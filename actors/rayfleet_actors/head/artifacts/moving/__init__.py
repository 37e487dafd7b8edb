"""Brings in the bytes that lie elsewhere: those of the first release, and those from before a bucket."""
