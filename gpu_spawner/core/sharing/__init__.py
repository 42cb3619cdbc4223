"""What `gpu-spawner sharing` decides."""
