"""Turning it on, and running with less than everything."""

import re
from pathlib import Path

import pytest
import yaml
from traitlets.config import Config

import gpu_spawner
from gpu_spawner.hub.setup import BadConfiguration
from gpu_spawner.sandbox import SandboxError
from gpu_spawner.sandbox.objects import node, rule
from tests.support.cluster import eventually
from tests.support.hub import new_hub, running_hub
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import assert_no_gpu, limits

EXAMPLES = Path(__file__).parents[2] / "jupyter_config"
CONFIGURE = "gpu_spawner.configure(c)\n"
ALONE = 'c.JupyterHub.spawner_class = "gpu_spawner.GPUSpawner"\n'


def test_the_example_configuration_with_the_example_permissions(sandbox, cluster):
    kubeconfig = sandbox.hub_account("hub", [])
    cluster.add(*yaml.safe_load_all((EXAMPLES / "rbac.yaml").read_text()))
    cluster.add(node("cpu"), a100(taints=["nvidia-gpu=server:NoSchedule"]))
    config = f"load_subconfig({str(EXAMPLES / 'jupyterhub_config.py')!r})"
    with running_hub(sandbox, config, kubeconfig=kubeconfig) as hub:
        hub.expect_free({"A100-SXM4-40GB": 4})
        pod = hub.user().start({"profile": "large", "gpu_model": "a100"})
        assert "pytorch" in pod["spec"]["containers"][0]["image"]
        assert pod["spec"]["containers"][0]["resources"]["requests"] == {
            "cpu": "4",
            "memory": str(32 * 2**30),
            GPU: "1",
        }
        assert_no_gpu(hub.user().start({"profile": "small"}))
        assert "gpu-spawner lacks" not in hub.log
        hub.stop_all()


def test_spawner_class_alone(sandbox, cluster):
    cluster.add(node("cpu"), t4())
    with running_hub(sandbox, ALONE) as hub:
        user = hub.user().log_in()
        eventually(lambda: "1 of 1 free" in user.form())
        assert "/hub/static/gpu-spawner/selector.js" in user.form()
        assert "data-refresh-url" not in user.form()
        assert re.findall(r'name="gpu_wait" value="(\w+)"', user.form()) == ["true"]
        assert user.session.get(f"{hub.url}/static/gpu-spawner/selector.js").ok
        assert hub.api("GET", "/gpu/offers").status_code == 404

        assert user.submit({"gpu_model": "T4", "gpu_count": "1"}) is None
        assert limits(user.pod) == {GPU: "1"}
        assert "The only T4 GPU is in use" in hub.user().refusal({"gpu_count": 1})
        assert_no_gpu(hub.user().start())
        hub.stop_all()


def test_spawner_class_alone_with_a_bad_configuration_still_starts_cpu_servers(sandbox, cluster):
    cluster.add(node("cpu"), t4())
    with running_hub(sandbox, ALONE + "c.GPUSpawner.gpu_config = {'tolerates': []}") as hub:
        assert "gpu_config has an error" in hub.user().refusal({"gpu_count": 1})
        assert hub.user().start()
        assert hub.log.count("gpu_config.tolerates: unknown key; the nearest valid one is tolerate") == 1
        hub.stop_all()


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (
            "c.GPUSpawner.gpu_config = {'pod': {'shm': '1Gi'}}",
            "gpu_config.pod.shm: unknown key; the nearest valid one is shm_size",
        ),
        (
            "c.GPUSpawner.gpu_config = {'models': {'T4': {'override': {'imagee': 'x'}}}}",
            "gpu_config.models.T4.override.imagee: not a KubeSpawner setting; the nearest valid one is image",
        ),
        (
            "c.GPUSpawner.gpu_config = {'pod': {'override': {'mem_limit': '8Gi'}}}",
            "gpu_config.pod.override.mem_limit: 8Gi",
        ),
        (
            "c.GPUSpawner.gpu_config = {'pod': {'override': {'extra_pod_config': {'runtimeClass': 'x'}}}}",
            "runtimeClass",
        ),
        ("c.GPUSpawner.gpu_config = 'missing.yaml'", "missing.yaml: No such file"),
        ("c.JupyterHub.spawner_class = 'simple'", "needs a KubeSpawner"),
    ],
)
def test_a_bad_configuration_is_named(config, problem):
    with pytest.raises(BadConfiguration, match=re.escape(problem)):
        exec(f"{config}\n{CONFIGURE}", {"c": Config(), "gpu_spawner": gpu_spawner})


def test_a_bad_configuration_stops_the_hub(sandbox):
    hub = new_hub(sandbox, f"c.GPUSpawner.gpu_config = 'missing.yaml'\n{CONFIGURE}")
    with pytest.raises(SandboxError, match="exited with status 1") as failure:
        hub.start()
    hub.stop()
    assert "missing.yaml: No such file" in str(failure.value)
    assert "Traceback" not in str(failure.value)


def test_with_only_a_stock_hubs_permissions(sandbox, cluster):
    cluster.add(node("cpu"), t4())
    with running_hub(sandbox, CONFIGURE, rules=[]) as hub:
        user = hub.user().log_in()
        assert "The list of GPUs cannot be read" in user.form()
        assert "cannot read the cluster's list of GPUs" in user.refusal({"gpu_count": 1})
        assert user.submit({"gpu_count": "0"}) is None
        assert_no_gpu(user.pod)
        assert hub.log.count("lacks the permission to list and watch nodes") == 1
        hub.stop_all()


def test_watching_one_namespace_leaves_free_unknown_and_the_rest_to_the_scheduler(sandbox, cluster):
    cluster.add(t4())
    job = cluster.hold("t4", {GPU: 1})
    config = "c.GPUSpawner.gpu_config.update({'watch': 'namespace'})\n" + CONFIGURE
    with running_hub(sandbox, config, rules=[rule("nodes", "list watch")]) as hub:
        hub.expect_free({"T4": None})
        user = hub.user().log_in()
        assert "free: unknown, of 1" in user.form()
        assert user.ask({"gpu_model": "t4"}) is None
        eventually(lambda: "Insufficient nvidia.com/gpu" in str(user.pod))
        cluster.api.delete(job)
        assert user.outcome() is None
        assert "The only T4 GPU is in use" in hub.user().refusal({"gpu_model": "t4"})
        hub.stop_all()


def test_a_restarted_hub_counts_its_running_servers(sandbox, cluster):
    cluster.add(t4())
    with running_hub(sandbox, CONFIGURE) as hub:
        hub.expect_free({"T4": 1})
        user = hub.user()
        user.start({"gpu_count": 1})
        hub.restart()
        hub.expect_free({"T4": 0})
        user.stop()
        hub.expect_free({"T4": 1})
