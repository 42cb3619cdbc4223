"""Reads a server's GPUs through NVML, in a process of its own. For the panel and for `check`."""
