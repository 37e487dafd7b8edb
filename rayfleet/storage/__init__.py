"""Keeps bytes: in files, archives and buckets."""
