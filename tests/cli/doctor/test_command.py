import json
import shlex
import subprocess
from contextlib import suppress

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.api import ApiError, path_of
from gpu_spawner.sandbox.cluster import GPU_RULES
from gpu_spawner.sandbox.demo import cluster_objects
from tests.support.cluster import OTHER_NAMESPACE, eventually
from tests.support.nodes import GPU, a100, t4

LABEL = "nvidia.com/device-plugin.config"


@pytest.fixture(scope="module")
def hubs_kubeconfig(sandbox):
    return sandbox.hub_account("examined", GPU_RULES)


@pytest.fixture
def doctor(cluster, hubs_kubeconfig):
    cluster.add(objects.node("cpu"), a100())

    def run(*arguments, config="", account="examined", kubeconfig=cluster.sandbox.control_plane.kubeconfig):
        options = ["--config", "-", "--service-account", account, "--kubeconfig", str(kubeconfig)]
        return CliRunner().invoke(main, ["doctor", *options, *arguments], config, catch_exceptions=False)

    return run


def findings(result):
    return [(each["check"], each["severity"]) for each in json.loads(result.stdout)["findings"]]


def test_a_healthy_cluster_is_quiet_and_nothing_is_changed(doctor, cluster):
    nodes = (item for item in cluster_objects() if item["kind"] == "Node")
    # The demo hides the first, and the second has no GPUs without its ResourceSlice.
    cluster.add(*(node for node in nodes if node["metadata"]["name"] not in ("t4-3", "dra-1")))
    before = cluster.api.get("/api/v1/nodes")["items"]
    result = doctor(config="tolerate: [nvidia-gpu=server]\n".encode("utf-16"))
    assert (result.exit_code, result.output) == (0, "Found no problems.\n")
    assert cluster.api.get("/api/v1/nodes")["items"] == before


def test_findings_come_with_their_fixes_and_only_errors_fail(doctor, cluster):
    cluster.add(*(t4(f"t4-{number:02}", taints=[]) for number in range(15)))
    cluster.hold("cpu", {}, tolerations=[{"key": GPU, "operator": "Exists"}])
    warned = doctor()
    assert warned.exit_code == 0
    for words in ("Nodes (15): t4-00, ", " and 3 more", "Pod: elsewhere/job", "Found 2 warnings."):
        assert words in warned.stdout
    assert warned.stdout.count("Fix: ") == 2

    config = "pod: {runtime_class: nvidia}"
    failed = doctor("--json", config=config)
    report = json.loads(failed.stdout)
    assert (failed.exit_code, report["ok"], report["complete"]) == (1, False, True)
    assert findings(failed)[0] == ("runtime-class", "error")
    assert len(report["findings"][1]["nodes"]) == 15
    metadata = {"name": "nvidia"}
    cluster.add(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "n"}
    )
    assert "runtime-class" in json.loads(doctor("--json", config=config).stdout)["passed"]


def test_needs_follow_the_configuration_and_the_printed_commands_meet_them(doctor, sandbox, tmp_path):
    own = sandbox.hub_account("examined-stock", [objects.rule("nodes", "list")])
    assert (
        "no service account hub in the namespace elsewhere" in doctor("-n", "elsewhere", account="hub").stdout
    )
    result = doctor(account="examined-stock")
    assert result.exit_code == 1
    assert "jupyterhub/examined-stock may not watch nodes across the cluster" in result.stdout
    assert "may not list or watch pods across the cluster" in result.stdout
    assert "pods across" not in doctor(account="examined-stock", config="watch: namespace").stdout
    pools = "{watch: namespace, pools: [{model: T4, per_node: 1, node_selector: {a: b}}]}"
    assert doctor(account="examined-stock", config=pools).exit_code == 0
    assert "may not watch nodes" in doctor(account="examined-stock", kubeconfig=own).stdout

    for line in result.stdout.splitlines():
        if line.strip().startswith("kubectl "):
            admin = [f"--kubeconfig={sandbox.control_plane.kubeconfig}", f"--cache-dir={tmp_path}"]
            subprocess.run([sandbox.programs / "kubectl", *admin, *shlex.split(line)[1:]], check=True)
    eventually(lambda: doctor(account="examined-stock").stdout == "Found no problems.\n")


def test_what_the_caller_may_not_read_is_not_checked_and_never_passed(doctor, sandbox, hubs_kubeconfig):
    config = "pod: {runtime_class: nvidia}"
    in_hub = doctor("--json", config=config, kubeconfig=hubs_kubeconfig)
    assert findings(in_hub) == [("runtime-class", "error")]
    rules = [rule for rule in GPU_RULES if "runtimeclasses" not in rule["resources"]]
    limited = sandbox.hub_account("examining-limited", rules)
    expected = {("permissions", "note"), ("runtime-class", "not_checked")}
    options = {"config": config, "account": "examining-limited", "kubeconfig": limited}
    eventually(lambda: set(findings(doctor("--json", **options))) == expected)

    outsider = sandbox.hub_account("examining-outsider", [])
    report = json.loads(doctor("--json", config=config, kubeconfig=outsider).stdout)
    assert (report["passed"], report["complete"]) == ([], False)
    assert {each["severity"] for each in report["findings"]} == {"not_checked"}
    text = doctor(config=config, kubeconfig=outsider).stdout
    assert text.count("You may not list nodes.") == 1
    assert text.endswith("14 checks could not be run.\n")


def test_the_sharing_label_is_looked_up_where_the_nodes_plugin_would(doctor, cluster, hubs_kubeconfig):
    cluster.add(t4(labels={LABEL: "tesla-t4"}))
    assert "has no effect" in doctor().stdout
    volumes = [{"name": "all", "configMap": {"name": "plugin"}}]
    plugin = objects.pod("plugin", OTHER_NAMESPACE, "t4", {}, volumes=volumes, tolerations=[])
    plugin["spec"]["containers"][0] |= {
        "env": [{"name": "NODE_LABEL", "value": LABEL}, {"name": "CONFIG_FILE_SRCDIR", "value": "/all"}],
        "volumeMounts": [{"name": "all", "mountPath": "/all"}],
    }
    cluster.add(plugin)
    assert "the ConfigMap elsewhere/plugin does not exist" in doctor().stdout

    metadata = {"name": "plugin", "namespace": OTHER_NAMESPACE}
    cluster.add(
        configs := {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"t4": ""}}
    )
    result = doctor()
    assert result.exit_code == 1
    assert "Set the label to t4," in result.stdout
    assert findings(doctor("--json", kubeconfig=hubs_kubeconfig)) == [("sharing-label", "not_checked")]
    cluster.api.patch(path_of(configs), {"data": {"tesla-t4": ""}})
    assert doctor().stdout == "Found no problems.\n"


def test_where_no_plugin_runs_the_cluster_policy_names_the_config_map(doctor, cluster):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"plural": "clusterpolicies", "kind": "ClusterPolicy"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusterpolicies.nvidia.com"},
        "spec": spec,
    }
    policy = {
        "apiVersion": "nvidia.com/v1",
        "kind": "ClusterPolicy",
        "metadata": {"name": "cluster-policy"},
        "spec": {"devicePlugin": {"config": {"name": "shares"}}},
        "status": {"namespace": OTHER_NAMESPACE},
    }

    def succeeds(request, *arguments):
        with suppress(ApiError):
            return bool(request(*arguments))
        return False

    cluster.add(t4(labels={LABEL: "t4"}), definition)
    eventually(lambda: succeeds(cluster.api.post, "/apis/nvidia.com/v1/clusterpolicies", policy))
    assert "the ConfigMap elsewhere/shares does not exist" in doctor().stdout
    cluster.api.delete(path_of(definition))
    eventually(lambda: not succeeds(cluster.api.get, path_of(definition)))


def test_bad_input_ends_with_a_message(doctor, tmp_path):
    assert "standard input: line 1: gpu_config.tolerat: unknown key" in doctor(config="tolerat: []").stderr
    assert "no kubeconfig at" in doctor(kubeconfig=tmp_path / "none").stderr
