"""Tells whether what a run writes will still be there after its server has stopped."""

from contextlib import suppress
from typing import Any

from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.site_form import may_read_options
from gpu_spawner.k8s.tree import Object

# A host's folder does last, but the next server may be on another node.
_PASSING = {"configMap", "downwardAPI", "emptyDir", "ephemeral", "hostPath", "image", "projected", "secret"}


def lasting_mounts(spawner: Any) -> dict[str, bool]:
    """For each mount of the running server, whether it outlasts the pod."""
    pod = spawner.pod_reflector and spawner.pod_reflector.pods.get(f"{spawner.namespace}/{spawner.pod_name}")
    return mounts_of(pod) if pod else {}


def mounts_of(pod: Object) -> dict[str, bool]:
    lasting = {each["name"] for each in pod["spec"].get("volumes") or () if not each.keys() & _PASSING}
    mounts = pod["spec"]["containers"][0].get("volumeMounts") or ()
    return {each["mountPath"]: each["name"] in lasting and not each.get("readOnly") for each in mounts}


async def may_have_lasting_volume(twin: Any) -> bool:
    """Spares a wait in line for a run that would then be refused. The site's code may yet add a volume."""
    with suppress(Exception):
        await twin.load_user_options()
        return may_read_options(twin) or any(mounts_of(to_manifest(await twin.get_pod_manifest())).values())
    return True
