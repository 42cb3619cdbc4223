"""What Zero to JupyterHub does by default, for commands that cannot ask the hub."""

from dataclasses import replace

from gpu_spawner.core.pods import Demand
from gpu_spawner.core.taints import Toleration

HUB_ACCOUNT = "hub"
SCHEDULER_SELECTOR = "component=user-scheduler"
_USER_TOLERATIONS = (
    Toleration("hub.jupyter.org/dedicated", "user", "NoSchedule"),
    Toleration("hub.jupyter.org_dedicated", "user", "NoSchedule"),
)


def with_user_tolerations(site: Demand) -> Demand:
    return replace(site, tolerations=site.tolerations + _USER_TOLERATIONS)
