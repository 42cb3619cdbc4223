"""The rules of `gpu-spawner verify`: which pods to start, and what their reports show."""
