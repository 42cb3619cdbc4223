"""The demo's nodes, workloads, booking and hub configuration."""

import re
import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

import requests

from gpu_spawner.sandbox import SandboxError, dra
from gpu_spawner.sandbox.api import Object
from gpu_spawner.sandbox.autoscaler import NodeGroup
from gpu_spawner.sandbox.objects import namespace, node, nvidia_node, pod
from gpu_spawner.store.location import FILE_NAME
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import Holding
from gpu_spawner.usage.samples import made_up_records

_A100 = ("NVIDIA-A100-SXM4-40GB", 40960)
_L4 = dra.device("NVIDIA L4", 23034)
_SERVER_TAINT = ["nvidia-gpu=server:NoSchedule"]

_HUB_CONFIG = """\
import pathlib

import gpu_spawner

c.Authenticator.admin_users = {"admin"}
c.JupyterHub.allow_named_servers = True
c.JupyterHub.template_vars = {
    "announcement": "Demo: JupyterHub and Kubernetes are real. "
    "The nodes, their GPUs and the autoscaler are simulated.",
    "announcement_spawn": "",  # the selector says it
}
c.KubeSpawner.default_url = "/lab"
c.KubeSpawner.tolerations = [  # as Zero to JupyterHub has them
    {"key": key, "value": "user", "effect": "NoSchedule"}
    for key in ("hub.jupyter.org/dedicated", "hub.jupyter.org_dedicated")
]
# The sandbox keeps a home between starts, as a volume would. `run --detach` looks for one.
c.KubeSpawner.volumes = [{"name": "home", "nfs": {"server": "simulated", "path": "/"}}]
c.KubeSpawner.volume_mounts = [{"name": "home", "mountPath": str(pathlib.Path("../homes").resolve())}]
c.KubeSpawner.http_timeout = 120
c.KubeSpawner.delete_grace_period = 5
c.KubeSpawner.profile_list = [
    {
        "display_name": "Small: 1 CPU, 4 GB of memory",
        "slug": "small",
        "kubespawner_override": {"cpu_guarantee": 1, "mem_guarantee": "4G"},
    },
    {
        "display_name": "Large: 8 CPUs, 32 GB of memory",
        "slug": "large",
        "kubespawner_override": {"cpu_guarantee": 8, "mem_guarantee": "32G"},
    },
]
c.GPUSpawner.gpu_config = "gpu_config.yaml"
"""
_MADE_UP = """\
c.JupyterHub.template_vars["announcement_gpu_usage"] = (
    "Demo: this history is made up, with the users made-up-1 to made-up-8. "
    "Servers that you start are added to it."
)
"""
_BOOKER = """\
c.JupyterHub.services = [{{"name": "demo", "api_token": {token!a}}}]
c.JupyterHub.load_roles = [{{"name": "booker", "scopes": ["admin:servers"], "services": ["demo"]}}]
"""
MEMBERS = {"presenters": "presenter", "cs101": "student"}
"""The one user of each group."""

GPU_CONFIG = """\
tolerate: ["nvidia-gpu=server:NoSchedule"]
models:
  A100: {description: For training}
  T4: {description: For inference and courses}
pod: {shm_size: 2Gi}
limits:
  - {max_gpus: 4, max_duration: 8h, default_duration: 2h}
  - {users: [student], max_gpus: 1, modes: [shared, mig], default_gpus: 1, gpu_hours_per_week: 2}
idle: {stop_after: 10m, warn_before: 7m}
reservations:
  - {name: workshop, groups: [presenters]}
pools:
  - {model: A10G, per_node: 1, max_nodes: 2, startup: 20s,
     node_selector: {node.kubernetes.io/instance-type: g5.xlarge}}
"""


def hub_config(password: str | None, members: Mapping[str, str], booking_token: str | None) -> str:
    """Only the demo as it comes has a token for `book_class`, and made-up usage."""
    groups = {group: {"users": [user]} for group, user in members.items()}
    return (
        _HUB_CONFIG
        + (_MADE_UP + _BOOKER.format(token=booking_token) if booking_token else "")
        + f"c.DummyAuthenticator.password = {password!a}\n" * bool(password)
        + f"c.JupyterHub.load_groups = {groups!a}\ngpu_spawner.configure(c)\n"
    )


def members_of(groups: Iterable[str]) -> dict[str, str]:
    """A user for each group, with the group's name as far as JupyterHub allows that."""
    return {group: re.sub(r"[\s/]+", "-", group.lower()) for group in sorted(groups)}


def make_up_usage(hub_folder: Path) -> None:
    """Fills the ledger before the hub starts, so that the admin's charts have something to show."""
    users = {f"made-up-{n}": ["made-up-research" if n <= 5 else "made-up-course"] for n in range(1, 9)}
    holdings = (
        Holding("A100-SXM4-40GB", "exclusive", None, 1, 1),
        Holding("A100-SXM4-40GB", "exclusive", None, 2, 2),
        Holding("A100-SXM4-40GB", "mig", "1g.5gb", 1, 1 / 7),
        Holding("RTX-3070", "shared", None, 1, 1 / 8),
        Holding("V100-SXM2-16GB", "exclusive", None, 1, 1),
        Holding("T4", "exclusive", None, 1, 1),
    )
    Store(str(hub_folder / FILE_NAME)).write(
        made_up_records(users, time.time(), count=600, holdings=holdings)
    )


def class_booking(now: float) -> dict[str, object]:
    """Its first lesson is 5 to 10 minutes away, so that a visitor sees both the time before it and during it.

    It takes the only shared T4s, which nothing else in the demo needs.
    """
    start = datetime.fromtimestamp((now // 300 + 2) * 300, UTC)
    return {
        "name": "cs101",
        "groups": ["cs101"],
        "gpu_model": "T4",
        "gpu_mode": "shared",
        "gpu_count": 30,
        "start": start.isoformat(),
        "end": (start + timedelta(hours=3)).isoformat(),
        "weekly_until": (start + timedelta(weeks=12)).date().isoformat(),
    }


def book_class(hub_url: str, token: str) -> None:
    with requests.Session() as session:
        session.trust_env = False
        url, headers = f"{hub_url}/hub/api/gpu/bookings", {"Authorization": f"token {token}"}
        # The hub answers 503 until it has read the nodes.
        for _ in range(60):
            answer = session.post(url, json=class_booking(time.time()), headers=headers, timeout=60)
            if answer.status_code != requests.codes.service_unavailable:
                break
            time.sleep(1)
    if not answer.ok:
        raise SandboxError(f"the hub refused the demo's booking: {answer.text}")


def settings_for_runs(hub_url: str, password: str | None) -> str:
    """A shell script that gives a terminal `gpu-spawner`, the hub's address, and a token for runs."""
    body = {
        "auth": {"username": "admin", "password": password or "any"},
        "scopes": ["servers!user", "access:servers!user"],
        "note": "For gpu-spawner run",
    }
    with requests.Session() as session:
        session.trust_env = False
        answer = session.post(f"{hub_url}/hub/api/users/admin/tokens", json=body, timeout=60)
    if not answer.ok:
        raise SandboxError(f"the hub refused the demo's token: {answer.text}")
    return (
        f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"\n'
        f"export JUPYTERHUB_API_URL={hub_url}/hub/api JUPYTERHUB_API_TOKEN={answer.json()['token']}\n"
    )


def node_groups() -> list[NodeGroup]:
    labels = {"node.kubernetes.io/instance-type": "g5.xlarge"}
    return [NodeGroup(nvidia_node("a10g", "NVIDIA-A10G", 23028), labels, max_nodes=2, startup_seconds=20)]


def cluster_objects() -> list[Object]:
    return [
        node("cpu-1"),
        node("cpu-2"),
        *dra.device_classes(),
        node("dra-1", taints=["nvidia.com/gpu=present:NoSchedule"]),
        dra.resource_slice("dra-1", dra.device("NVIDIA H100 80GB HBM3", 81559), _L4, _L4),
        nvidia_node("a100-1", *_A100, cards=4),
        nvidia_node("a100-2", *_A100, cards=4),
        nvidia_node("a100-time-sliced", *_A100, replicas=8),
        nvidia_node("a100-mig", *_A100, slices={"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}),
        nvidia_node("v100-1", "Tesla-V100-SXM2-16GB", 16384, cards=2, taints=_SERVER_TAINT),
        nvidia_node("v100-2", "Tesla-V100-SXM2-16GB", 16384, cards=2, taints=_SERVER_TAINT),
        nvidia_node("rtx-3070", "NVIDIA-GeForce-RTX-3070", 8192, replicas=8, taints=_SERVER_TAINT),
        nvidia_node("t4-1", "Tesla-T4", 15360),
        nvidia_node("t4-2", "Tesla-T4", 15360),
        nvidia_node("t4-3", "Tesla-T4", 15360, taints=["maintenance=fan:NoSchedule"]),
        nvidia_node("t4-time-sliced", "Tesla-T4", 15360, cards=3, replicas=10),
        namespace("training"),
        pod("fine-tune", "training", "a100-2", {"nvidia.com/gpu": 3, "cpu": 12}),
        pod("evaluate", "training", "a100-time-sliced", {"nvidia.com/gpu": 1}),
        pod("embed", "training", "a100-mig", {"nvidia.com/mig-3g.20gb": 1}),
        pod("sweep", "training", "v100-1", {"nvidia.com/gpu": 2}),
    ]
