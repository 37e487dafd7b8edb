"""Lets a head die: keeps the copy in the bucket, restores from it, and fences the head that was replaced."""
