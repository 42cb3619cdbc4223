"""Reading and changing how NVIDIA's GPU Operator shares cards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gpu_spawner.core.sharing.manifests import KEYS_ANNOTATION
from gpu_spawner.core.sharing.nodes import plugin_nodes
from gpu_spawner.core.sharing.operator import Installation, Object, active_policy, dig, locate
from gpu_spawner.core.sharing.plan import Plan
from gpu_spawner.kube.client import Cluster, ClusterError, NotFound

_POLICIES = ("nvidia.com", "v1", "clusterpolicies")
# The `app` labels of the pods that read the ConfigMap.
_READERS = (
    "nvidia-device-plugin-daemonset",
    "gpu-feature-discovery",
    "nvidia-device-plugin-mps-control-daemon",
)


class Step(NamedTuple):
    what: str
    request: Callable[..., Any]
    may_be_gone: bool = False

    def take(self, cluster: Cluster, **options: str) -> None:
        with suppress(*[NotFound] if self.may_be_gone else []):
            cluster.call(self.what, self.request, **options)


def read_installation(cluster: Cluster, name: str | None, namespace: str | None) -> Installation:
    policies = []
    with suppress(NotFound):
        request = partial(cluster.api("CustomObjectsApi").list_cluster_custom_object, *_POLICIES)
        policies = list(cluster.pages("ClusterPolicies", request))
    policy = active_policy(policies)
    name, namespace = locate(policy, name, namespace)

    def config_map(name: str | None) -> Object | None:
        request = cluster.api("CoreV1Api").read_namespaced_config_map
        with suppress(NotFound):
            return (
                cluster.call(f"read ConfigMap {namespace}/{name}", request, name, namespace) if name else None
            )
        return None

    layouts = config_map(dig(policy, "spec.migManager.config.name"))
    nodes = plugin_nodes(cluster.nodes())
    return Installation(policy, name, namespace, config_map(name), layouts, nodes, list(cluster.pods()))


def carry_out(plan: Plan, cluster: Cluster, installation: Installation) -> Iterator[str]:
    """Yields what it has done. It rehearses first, so a missing permission leaves nothing half done."""
    steps = list(_steps(plan, cluster, installation))
    for step in steps:
        step.take(cluster, dry_run="All")
    for step in steps:
        try:
            step.take(cluster)
        except ClusterError as error:
            raise ClusterError(f"{error}\nRun this again to finish the rest.") from None
        yield step.what


def _steps(plan: Plan, cluster: Cluster, installation: Installation) -> Iterator[Step]:
    """Keys are added first and removed last, so that wherever this stops, no label names a missing key."""
    core, name, namespace = cluster.api("CoreV1Api"), installation.name, installation.namespace
    title = f"ConfigMap {namespace}/{name}"

    def contents(data: Mapping[str, str | None], keys: frozenset[str], **metadata: str) -> dict[str, Any]:
        annotations = {KEYS_ANNOTATION: ",".join(sorted(keys)) or None}
        return {"metadata": {**metadata, "annotations": annotations}, "data": dict(data)}

    written = {key: text for key, text in plan.data.items() if plan.data_before.get(key) != text}
    all_keys = plan.keys | plan.keys_before
    if installation.config_map is None and written:
        body = contents(written, all_keys, name=name)
        yield Step(f"create {title}", partial(core.create_namespaced_config_map, namespace, body))
    elif written or all_keys != plan.keys_before:
        body = contents(
            written, all_keys, resourceVersion=dig(installation.config_map, "metadata.resourceVersion")
        )
        yield Step(f"update {title}", partial(core.patch_namespaced_config_map, name, namespace, body))

    for node in plan.nodes:
        if node.labels or node.annotations:
            labels = {label: new or None for label, (_, new) in node.labels.items()}
            body = {"metadata": {"labels": labels, "annotations": node.annotations}}
            yield Step(f"label node {node.name}", partial(core.patch_node, node.name, body))

    if plan.restarts_all or plan.policy_annotations:
        policy = installation.policy["metadata"]["name"]
        patch = cluster.api("CustomObjectsApi").patch_cluster_custom_object
        yield Step(f"patch ClusterPolicy {policy}", partial(patch, *_POLICIES, policy, _policy_patch(plan)))

    # Not a rollout of the DaemonSets, which would restart the plugin under other nodes' users too.
    restarted = {node.name for node in plan.nodes if node.needs_restart}
    for pod in installation.pods:
        metadata, host = pod["metadata"], pod["spec"].get("nodeName")
        if (
            host in restarted
            and metadata["namespace"] == namespace
            and dig(metadata, "labels.app") in _READERS
        ):
            request = partial(core.delete_namespaced_pod, metadata["name"], namespace)
            yield Step(f"delete pod {namespace}/{metadata['name']} on {host}", request, may_be_gone=True)
    for node in plan.nodes:
        if node.loaded:
            body = {"metadata": {"annotations": node.loaded}}
            yield Step(
                f"annotate node {node.name}", partial(core.patch_node, node.name, body), may_be_gone=True
            )

    removed = dict.fromkeys(plan.data_before.keys() - plan.data.keys())
    if removed and not plan.data:
        yield Step(
            f"delete {title}", partial(core.delete_namespaced_config_map, name, namespace), may_be_gone=True
        )
    elif removed or all_keys != plan.keys:
        request = partial(core.patch_namespaced_config_map, name, namespace, contents(removed, plan.keys))
        yield Step(f"remove the old keys of {title}", request)


def _policy_patch(plan: Plan) -> dict[str, Any]:
    name, default, strategy = (value or None for value in plan.settings)
    spec: dict[str, Any] = {"devicePlugin": {"config": {"name": name, "default": default} if name else None}}
    if plan.settings.mig_strategy != plan.settings_before.mig_strategy:
        spec["mig"] = {"strategy": strategy}
    return {"metadata": {"annotations": plan.policy_annotations}, "spec": spec}
