"""Gives a server's own container the CPU, memory and image that go with its GPUs."""

import copy
from collections.abc import Mapping

from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.placement import Manifest
from gpu_spawner.admission.sizing import MIB
from gpu_spawner.cluster.pods import requests_of, server_container
from gpu_spawner.k8s.quantity import parse_amounts
from gpu_spawner.k8s.tree import put

# JupyterHub and KubeSpawner describe the server to itself in these, and its extensions show them.
_VARIABLES = {
    ("requests", "cpu"): "CPU_GUARANTEE",
    ("limits", "cpu"): "CPU_LIMIT",
    ("requests", "memory"): "MEM_GUARANTEE",
    ("limits", "memory"): "MEM_LIMIT",
}
_IMAGE_VARIABLES = ("JUPYTER_IMAGE", "JUPYTER_IMAGE_SPEC")


def fit_to_grant(pod: Manifest, grant: Grant, defaults: Mapping[str, str]) -> Manifest:
    """Repeating it changes nothing. `defaults` are the namespace's, as `Constraints` has them."""
    if not (any(grant.floor) or grant.images):
        return pod
    pod = copy.deepcopy(pod)
    server = server_container(pod["spec"])
    for name, amount in grant.floor.amounts.items():
        for side in _raise(server, name, amount, defaults):
            _set_variable(server, _VARIABLES[side, name], str(amount / 1000 if name == "cpu" else amount))
        if _amount(pod["spec"], "requests", name) or _amount(pod["spec"], "limits", name):
            # Kubernetes rejects a pod whose own resources are less than its containers' together.
            needed = requests_of({**pod["spec"], "resources": None, "overhead": None})[name]
            _raise(pod["spec"], name, needed, {})
    if image := grant.images.get(server.get("image", "")):
        server["image"] = image
        for variable in _IMAGE_VARIABLES:
            _set_variable(server, variable, image)
    return pod


def image_notice(pod: Manifest, grant: Grant, overridden: str | None = None) -> str | None:
    """What to tell a user who does not get a GPU version of the image that they picked."""
    image = server_container(pod["spec"]).get("image")
    if overridden:
        return f"With a GPU, this hub runs the image {image} in place of your profile's {overridden}."
    if not grant.images or image in grant.images or image in grant.images.values():
        return None
    return f"This hub lists no GPU version of the image {image}, so your server runs it as it is."


def _raise(owner: Manifest, name: str, amount: int, defaults: Mapping[str, str]) -> list[str]:
    """Returns which of `requests` and `limits` it had to raise. A missing request defaults to the limit."""
    default = parse_amounts({name: defaults.get(f"requests.{name}", 0)})[name]
    default_limit = parse_amounts({name: defaults.get(f"limits.{name}")}).get(name)
    request, limit = _amount(owner, "requests", name), _amount(owner, "limits", name)
    if next(each for each in (request, limit, default) if each is not None) >= amount:
        return []
    sides = ["requests", "limits"] if 0 < (limit or default_limit or 0) < amount else ["requests"]
    for side in sides:
        put(owner, ("resources", side, name), _quantity(name, amount))
    return sides


def _amount(owner: Manifest, side: str, name: str) -> int | None:
    return parse_amounts((owner.get("resources") or {}).get(side)).get(name)


def _quantity(name: str, amount: int) -> str:
    return f"{amount}m" if name == "cpu" else str(amount) if amount % MIB else f"{amount // MIB}Mi"


def _set_variable(container: Manifest, name: str, value: str) -> None:
    """Keeps a variable in its place, because later ones may refer to it."""
    variables, ours = container.get("env") or [], {"name": name, "value": value}
    is_set = any(each["name"] == name for each in variables)
    container["env"] = [ours if e["name"] == name else e for e in variables] if is_set else [*variables, ours]
