"""The only mutable state in the hub: the watched cluster, and the claims in flight."""
