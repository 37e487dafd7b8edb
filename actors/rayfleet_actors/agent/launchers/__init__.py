"""Starts an attempt as a process or as a container."""
