"""Scripts that run in any image, so they import nothing of gpu-spawner, and work with Python 3.8."""
