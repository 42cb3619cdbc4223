"""What `gpu-spawner inject` decides."""
