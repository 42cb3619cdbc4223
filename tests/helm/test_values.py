"""The chart and the files beside it, with no cluster."""

import json
import subprocess
import sys
import tomllib

import pytest
import yaml
from click.testing import CliRunner
from traitlets.config import Config

from gpu_spawner.cli import main
from gpu_spawner.cluster.nodes import read_node
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.config.schema import ConfigError, parse_config
from gpu_spawner.sandbox.objects import node, nvidia_node
from tests.helm.charts import CHART, HELM, ROOT, by_kind, config_of, overlay_python, read, render
from tests.support.nodes import GPU
from tests.support.tools import ToolError, run

RECIPES = sorted((HELM / "recipes").glob("*.yaml"))

AS_PEOPLE_WRITE = """
config:
  tolerate:
  models:
    3070: {label: GeForce}
    T4:
  pod:
    shm_size: 8589934592
    override: {mem_limit: null, cpu_limit: 1.5, environment: {PROMPT: "{{ not a template }}: #1"}}
    scheduler: {kind: YuniKorn, queue: root.notebooks, group_queues: {2026: root.courses}}
  resources: {example.org/rtx: 3090}
  limits:
    - {groups: research, users: [1234, ada], models: 3070, modes: MIG, max_gpus: "4"}
    - {models: [A100, 3070], modes: [shared, Exclusive], default_gpus: }
  reservations: [{name: 2026, groups: presenters}]
  pools:
    - {model: 4090, per_node: 2, startup: 1h 30m, taints: "team=ml", node_selector: {gpu: true, rack: 7}}
  max_wait: 1.5H
"""


def test_the_schema_is_up_to_date():
    subprocess.run([sys.executable, ROOT / "scripts/schema.py", "--check"], check=True)


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = read(CHART / "Chart.yaml")
    assert chart["version"] == chart["appVersion"] == version


@pytest.mark.parametrize("values", [CHART / "values.yaml", *RECIPES], ids=lambda path: path.stem)
def test_lint(values):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--values", values)


@pytest.mark.parametrize(
    "values",
    [AS_PEOPLE_WRITE, "config:", json.dumps({"config": read(ROOT / "jupyter_config/gpu_config.yaml")})],
    ids=["lenient", "empty", "example"],
)
def test_the_configuration_means_the_same_after_helm(values):
    assert parse_config(config_of(render(values))) == parse_config(yaml.safe_load(values)["config"])


def test_helm_puts_models_in_alphabetical_order():
    config = config_of(render("config: {models: {A100-80GB: {label: Large}, A100: {label: Any}}}"))
    assert list(config["models"]) == ["A100", "A100-80GB"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("tolerates: []", "tolerates"),
        ("pod: {shm: 8Gi}", "shm"),
        ("models: {A100: {overide: {}}}", "overide"),
        ("limits: [{max_gpu: 1}]", "max_gpu"),
        ("limits: [{max_gpus: many}]", "max_gpus"),
        ("limits: [{modes: [sliced]}]", "sliced"),
        ("max_wait: 30", "max_wait"),
        ("max_wait: 30 minutes", "max_wait"),
        ("pools: [{model: T4, per_node: 1}]", "node_selector"),
        ("pools: [{model: T4, per_node: 0, node_selector: {a: b}}]", "per_node"),
    ],
)
def test_helm_refuses_what_would_stop_the_hub(config, named):
    with pytest.raises(ConfigError):
        parse_config(yaml.safe_load(config))
    with pytest.raises(ToolError, match=f"(?s)schema.*{named}"):
        render(f"config: {{{config}}}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("gpu_config: {}", "gpu_config"),
        ("rbac: {scope: all}", "rbac/scope"),
        ("rbac: {serviceAccount: hub}", "serviceAccount"),
        ("config: {watch: namespace}", "set rbac.scope"),
        ("{config: {watch: cluster}, rbac: {scope: namespace}}", "set rbac.scope"),
        ("rbac: {scope: none}", "config.pools"),
    ],
)
def test_helm_refuses_values_that_make_no_sense(values, message):
    with pytest.raises(ToolError, match=message):
        render(values)


def test_permissions_can_be_left_to_someone_else():
    rendered = render("rbac: {create: false}")
    assert list(by_kind(rendered)) == ["ConfigMap"]
    assert config_of(rendered) == {"watch": "cluster"}


def test_the_chart_kustomize_and_the_plain_file_give_the_same_permissions():
    def permissions(text):
        role, binding = (by_kind(text)[kind] for kind in ("ClusterRole", "ClusterRoleBinding"))
        assert binding["roleRef"]["name"] == role["metadata"]["name"]
        return role["rules"], binding["subjects"]

    chart, base = render(), run("kustomize", "build", HELM / "kustomize/base")
    plain = (ROOT / "jupyter_config/rbac.yaml").read_text()
    assert permissions(chart) == permissions(base) == permissions(plain)
    assert config_of(chart) == config_of(base)


@pytest.mark.parametrize(
    "taint", ["nvidia.com/gpu=present:NoSchedule", "amd.com/gpu:NoExecute", "sku=gpu:NoSchedule"]
)
def test_images_are_pulled_to_gpu_nodes_and_users_get_no_toleration(taint):
    overlay = read(HELM / "z2jh/values.yaml")
    puller = read_demand({"containers": [], "tolerations": overlay["prePuller"]["extraTolerations"]})
    assert puller.may_run_on(read_node(node("gpu", taints=[taint]), {}))
    assert not puller.may_run_on(read_node(node("other", taints=[taint, "sku=db:NoSchedule"]), {}))
    assert overlay.keys() == {"hub", "prePuller"}


def cloud_node(labels, taint):
    return node("running", {GPU: 1}, labels, [taint])


NVIDIA_TAINT, INSTANCE_TYPE = f"{GPU}=present:NoSchedule", "node.kubernetes.io/instance-type"
GKE_LABELS = {"cloud.google.com/gke-nodepool": "l4", "cloud.google.com/gke-accelerator": "nvidia-l4"}
AKS_LABELS = {"kubernetes.azure.com/agentpool": "t4", INSTANCE_TYPE: "Standard_NC8as_T4_v3"}
RUNNING = {
    "gke": (cloud_node(GKE_LABELS, NVIDIA_TAINT), ("L4", 4)),
    "eks": (cloud_node({INSTANCE_TYPE: "g5.2xlarge"}, NVIDIA_TAINT), ("A10G", 4)),
    "aks": (cloud_node(AKS_LABELS, "sku=gpu:NoSchedule"), ("T4", 4)),
    "bare-metal": (
        nvidia_node("running", "NVIDIA-A100-SXM4-40GB", 40960, 2, taints=["nvidia-gpu=server:NoSchedule"]),
        ("A100-SXM4-40GB", 2),
    ),
    "university": (nvidia_node("running", "NVIDIA-L40S", 46068, 2), ("L40S", 2)),
}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_loads_and_makes_one_offer_of_a_running_node_and_its_pool(recipe, tmp_path):
    c = Config()
    exec(overlay_python(by_kind(render(recipe.read_text()))["ConfigMap"], tmp_path), {"c": c})
    running, offer = RUNNING[recipe.stem]
    arguments = ["inventory", "--json", "--from", "-", "--config", c.GPUSpawner.gpu_config]
    result = CliRunner().invoke(main, arguments, input=json.dumps(running))
    assert [(each["model"], each["total"]) for each in json.loads(result.stdout)["offers"]] == [offer]
