"""`gpu-spawner validate`: checks a configuration, and shows what it gives a user."""
