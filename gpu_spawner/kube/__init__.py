"""The Kubernetes API. Objects are reduced to small records as they arrive."""
