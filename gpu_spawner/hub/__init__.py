"""The glue between JupyterHub, KubeSpawner and the rules in `core`."""
