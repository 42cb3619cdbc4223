"""A local Kubernetes for the demo and the tests. Only the kubelet and the GPUs are simulated."""


class SandboxError(Exception):
    """The message is for the person who started the sandbox."""
