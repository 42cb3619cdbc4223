"""Finds out whether a server's GPUs work."""
