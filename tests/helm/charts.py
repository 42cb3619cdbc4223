"""What is in helm/, as Helm, Kustomize and a hub's pod see it."""

from pathlib import Path

import yaml

from tests.support.tools import run

ROOT = Path(__file__).parents[2]
HELM = ROOT / "helm"
CHART = HELM / "gpu-spawner"


def read(path):
    return yaml.safe_load(path.read_text())


def by_kind(text):
    items = list(filter(None, yaml.safe_load_all(text)))
    found = {item["kind"]: item for item in items}
    assert len(found) == len(items)
    return found


def render(values="", *options):
    arguments = ["template", "gpus", CHART, "--namespace", "jupyterhub", "--values", "-", *options]
    return run("helm", *arguments, text=values)


def config_of(rendered):
    return yaml.safe_load(by_kind(rendered)["ConfigMap"]["data"]["gpu_config.yaml"])


def overlay_python(config_map, root):
    """Mounts the ConfigMap under `root` as the overlay says, and returns Python that runs as z2jh runs it."""
    hub = read(HELM / "z2jh/values.yaml")["hub"]
    (volume,) = (v for v in hub["extraVolumes"] if v["configMap"]["name"] == config_map["metadata"]["name"])
    (path,) = (mount["mountPath"] for mount in hub["extraVolumeMounts"] if mount["name"] == volume["name"])
    folder = root / path.lstrip("/")
    folder.mkdir(parents=True)
    for name, text in config_map["data"].items():
        (folder / name).write_text(text)
    entries = [code.replace(f'"{path}/', f'"{folder}/') for _, code in sorted(hub["extraConfig"].items())]
    lines = [f"exec({code!r}, {{'c': c}})" for code in entries]
    return "\n".join(['c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"', *lines, ""])
