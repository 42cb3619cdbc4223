"""What is right, by the generator's own knowledge of its nodes. Nothing here uses the rules under test."""

import copy

from gpu_spawner.sandbox import objects
from tests.support.agreement.generator import CONFIG, GPU_TAINTS


def probes(site, request, pod):
    """The pods that an admin would write by hand for this request, one for each kind that could serve.

    Each comes after its ResourceClaim, if it needs one. Taints, selectors and room are left to the scheduler.
    """
    tolerates_all = {"operator": "Exists"} in pod["spec"]["tolerations"]
    hosts = {}
    for machine in site.machines:
        for kind in machine.units:
            if kind.serves(request) and not (machine.is_barred and tolerates_all):
                hosts.setdefault(kind, []).append(machine.name)
    for number, (kind, names) in enumerate(hosts.items()):
        probe = _confined(pod, names, site)
        probe["metadata"]["name"] += f"-probe-{number}"
        resources = probe["spec"]["containers"][0]["resources"]
        if kind.product:
            yield kind.claim(probe["metadata"], request["count"])
            probe["spec"]["resourceClaims"] = [
                {"name": "gpu", "resourceClaimName": probe["metadata"]["name"]}
            ]
            resources["claims"] = [{"name": "gpu"}]
        else:
            resources["limits"] = {**resources.get("limits", {}), kind.resource: str(request["count"])}
        yield probe


def _confined(pod, names, site):
    pod = copy.deepcopy(pod)
    taints = (
        GPU_TAINTS + CONFIG["tolerate"] + [each["taint"] for each in CONFIG["reservations"] if site.groups]
    )
    pod["spec"]["tolerations"] += objects.node("", taints=taints)["spec"]["taints"]
    on_hosts = {"key": "kubernetes.io/hostname", "operator": "In", "values": names}
    affinity = pod["spec"].setdefault("affinity", {"nodeAffinity": {}})["nodeAffinity"]
    required = affinity.setdefault(
        "requiredDuringSchedulingIgnoredDuringExecution",
        {"nodeSelectorTerms": [{"matchExpressions": [on_hosts]}]},
    )
    for term in required["nodeSelectorTerms"]:
        if term["matchExpressions"] or "matchFields" in term:  # an empty term matches no node
            term["matchExpressions"].append(on_hosts)
    return pod


def fault_in_placement(site, request, gpu, pod, claim):
    """What is wrong with the GPUs that a bound pod got, given the request and the kind that was promised."""
    machine = next(machine for machine in site.machines if machine.name == pod["spec"]["nodeName"])
    if machine.is_barred:
        return f"placed on {machine.name}, which is unwell or reserved for others"
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    got = [kind for kind in machine.units for _ in range(int(limits.get(kind.resource, 0)))]
    for result in claim["status"]["allocation"]["devices"]["results"] if claim else ():
        got.append(machine.devices[int(result["device"].removeprefix("gpu-"))])
    is_right = len(got) == request["count"] and all(
        kind.serves(request)
        and (kind.mode, kind.profile, kind.memory_gb) == (gpu.mode, gpu.mig_profile, gpu.memory_gb)
        and (kind.card or "gpu") in gpu.model.lower().split("-")
        for kind in got
    )
    return None if is_right else f"got {got} on {machine.name}"
