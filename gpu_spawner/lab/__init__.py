"""The Jupyter Server extension behind the GPU panel."""


def _jupyter_server_extension_points() -> list[dict[str, object]]:
    from gpu_spawner.lab.app import GPUMonitor

    return [{"module": "gpu_spawner.lab", "app": GPUMonitor}]
