"""`gpu-spawner run` and `gpu-spawner runs`. The scripts in `remote/` run on the server."""
