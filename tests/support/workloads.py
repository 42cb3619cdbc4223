"""Workloads of every kind, and the pods that their controllers would make of them on the sandbox."""

import copy

from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.sandbox.agent import NEVER_STARTS
from gpu_spawner.sandbox.api import collection_path, path_of
from tests.support.cluster import OTHER_NAMESPACE, eventually
from tests.support.nodes import GPU

VERSIONS = {
    "Pod": "v1",
    "Job": "batch/v1",
    "CronJob": "batch/v1",
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "Notebook": "kubeflow.org/v1",
    "DevWorkspace": "workspace.devfile.io/v1alpha2",
}


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def workload(kind, name="train", containers=("main",), **spec):
    """A container is a name, or a manifest without an image."""
    containers = [{"name": each} if isinstance(each, str) else each for each in containers]
    pod = {"containers": [{**each, "image": "none"} for each in containers], **spec}
    once = {"template": {"spec": {**pod, "restartPolicy": "Never"}}}
    always = {
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
    components = [{"name": each.get("name"), "container": {"image": "none"}} for each in containers]
    attributes = {"attributes": {"pod-overrides": {"spec": spec}}} if spec else {}
    specs = {
        "Pod": pod,
        "Job": once,
        "CronJob": {"schedule": "0 3 * * *", "jobTemplate": {"spec": once}},
        "Deployment": always,
        "StatefulSet": always,
        "Notebook": {"template": {"spec": pod}},
        "DevWorkspace": {"started": True, "template": {**attributes, "components": components}},
    }
    metadata = {"name": name, "namespace": OTHER_NAMESPACE}
    return copy.deepcopy(
        {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": specs[kind]}
    )


def template_of(item):
    """For any kind but a DevWorkspace."""
    if item["kind"] == "Pod":
        return item
    template = item["spec"].get("jobTemplate", item)["spec"]["template"]
    return {**template, "metadata": item["metadata"]} if item["kind"] == "Notebook" else template


def store(cluster, item):
    """As the API server has it, which refuses any field that it does not know."""
    item = {**item, "metadata": {**item["metadata"], "namespace": OTHER_NAMESPACE}}
    if item["kind"] in ("Notebook", "DevWorkspace"):
        return item  # the sandbox has no such kind: it is the pod made of it that gets checked
    cluster.api.post(f"{collection_path(item)}?fieldValidation=Strict&dryRun=All", item)
    cluster.add(item)
    return cluster.api.get(path_of(item))


def schedule(cluster, item, name, waits=False, **changes):
    """The pod that a stored workload's controller would make, once the scheduler has decided on it."""
    template = _workspace_template(cluster, item) if item["kind"] == "DevWorkspace" else template_of(item)
    metadata = {key: template.get("metadata", {}).get(key) for key in ("labels", "annotations")}
    containers = [{**container, "image": NEVER_STARTS} for container in template["spec"]["containers"]]
    spec = {**template["spec"], "containers": containers, **changes}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {**metadata, "name": name}, "spec": spec}
    path = path_of(item if item["kind"] == "Pod" else store(cluster, pod))
    # The scheduler may see the pod before it sees the newest node.
    eventually(lambda: _is_waiting(cluster, path) if waits else "nodeName" in cluster.api.get(path)["spec"])
    return cluster.api.get(path)


def _is_waiting(cluster, path):
    conditions = cluster.api.get(path)["status"].get("conditions", ())
    return any(f"Insufficient {GPU}" in condition.get("message", "") for condition in conditions)


def _workspace_template(cluster, item):
    """As the DevWorkspace Operator does: a Deployment, and each override as a strategic merge patch on it."""
    content = item["spec"]["template"]
    components = [component for component in content["components"] if "container" in component]
    containers = [{"name": each["name"], "env": each["container"].get("env")} for each in components]
    deployment = store(cluster, workload("Deployment", f"of-{item['metadata']['name']}", containers))
    patches = [each.get("attributes", {}).get("pod-overrides", {}) for each in (*components, content)]
    assert not any({"containers", "initContainers"} & patch.get("spec", {}).keys() for patch in patches)
    for component in components:
        override = component.get("attributes", {}).get("container-overrides", {})
        assert not {"name", "image", "command", "args", "ports", "env"} & override.keys()
        patches.append({"spec": {"containers": [{"name": component["name"], **override}]}})
    for patch in patches:
        path, strategic = (
            f"{path_of(deployment)}?fieldValidation=Strict",
            "application/strategic-merge-patch+json",
        )
        deployment = cluster.api._json("PATCH", path, strategic, json={"spec": {"template": patch}})
    return deployment["spec"]["template"]
