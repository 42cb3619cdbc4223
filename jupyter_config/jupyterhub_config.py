"""An example hub: two sizes of server, with the GPU selector above them.

Add your own authenticator and storage. On Zero to JupyterHub, only the last part is needed.
"""

from pathlib import Path

import gpu_spawner

c = get_config()  # noqa: F821

c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
c.KubeSpawner.image = "quay.io/jupyter/scipy-notebook:latest"
c.KubeSpawner.profile_list = [
    {"display_name": "Small", "kubespawner_override": {"cpu_guarantee": 1, "mem_guarantee": "4G"}},
    {"display_name": "Large", "kubespawner_override": {"cpu_guarantee": 4, "mem_guarantee": "16G"}},
]

c.GPUSpawner.gpu_config = str(Path(__file__).with_name("gpu_config.yaml"))  # optional
gpu_spawner.configure(c)  # last
