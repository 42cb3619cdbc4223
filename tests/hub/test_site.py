"""A site's own spawner class, form and hooks keep working."""

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import assert_no_gpu, env, limits, tolerated

BASE_URL = "/jupyter/"
CONFIG = """
from kubernetes_asyncio.client import V1EnvVar, V1Toleration
from kubespawner import KubeSpawner
from traitlets import Unicode

class SiteSpawner(KubeSpawner):
    team = Unicode(config=True)

    async def start(self):
        self.team_at_start = self.team
        return await super().start()

    async def get_pod_manifest(self):
        pod = await super().get_pod_manifest()
        pod.metadata.labels["team"] = self.team_at_start
        return pod

async def profiles(spawner):
    append = lambda s: s.args + ["once"]
    return [{"display_name": "Only", "kubespawner_override": {"args": append, "cpu_guarantee": 1}}]

async def read_form(fields, spawner):
    assert not any(key.startswith("gpu_") for key in fields)
    return {"colour": fields["colour"][0]}

def apply_options(spawner, options):
    assert options.keys() <= {"colour"}
    spawner.environment["COLOUR"] = options.get("colour", "none")

def before(spawner):
    spawner.environment["HOOKED"] = "yes"

def modify(spawner, pod):
    container = pod.spec.containers[0]
    container.env.append(V1EnvVar("NAMES_SEEN", str(len([variable.name for variable in container.env]))))
    pod.spec.tolerations = [V1Toleration(key="site", operator="Exists")]
    if spawner.user.name == "confined":
        pod.spec.node_selector = {"pool": "cpu"}
    if spawner.user.name == "favoured":
        container.resources.limits["nvidia.com/gpu"] = "1"
    else:
        pod.spec.tolerations.append(V1Toleration(key="nvidia.com/gpu", operator="Exists"))
    return pod

c.JupyterHub.spawner_class = SiteSpawner
c.SiteSpawner.team = "blue"
c.SiteSpawner.profile_list = profiles
c.SiteSpawner.options_form = lambda spawner: '<input name="colour" value="red">'
c.SiteSpawner.options_from_form = read_form
c.SiteSpawner.apply_user_options = apply_options
c.SiteSpawner.pre_spawn_hook = before
c.SiteSpawner.modify_pod_hook = modify
c.SiteSpawner.post_stop_hook = lambda spawner: spawner.log.info("Site saw %s stop", spawner.user.name)
gpu_spawner.configure(c)
gpu_spawner.configure(c)
"""


def test_a_gpu_server(hub, cluster):
    cluster.add(a100(), t4())
    hub.catch_up()
    user = hub.user().log_in()
    form = user.form()
    assert form.count('id="gpu-selector"') == 1
    assert form.index('id="gpu-selector"') < form.index('name="colour"')
    assert user.session.get(f"{hub.url}/gpu/static/selector.js").ok

    assert user.submit({"colour": "green", "gpu_model": "a100"}) is None
    pod = user.pod
    assert (pod["spec"]["nodeName"], limits(pod), tolerated(pod)) == ("a100", {GPU: "1"}, {"site", GPU})
    assert pod["metadata"]["labels"]["team"] == "blue"
    assert pod["spec"]["containers"][0]["args"].count("once") == 1
    assert env(pod).items() >= {"COLOUR": "green", "HOOKED": "yes"}.items()
    assert "NAMES_SEEN" in env(pod)
    assert (
        len(
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
                "nodeSelectorTerms"
            ]
        )
        == 1
    )
    user.stop()
    eventually(lambda: f"Site saw {user.name} stop" in hub.log)


def test_a_gpu_toleration_from_the_sites_hook_does_not_reach_a_cpu_pod(hub, cluster):
    cluster.add(node("cpu"))
    assert_no_gpu(hub.user().start({"colour": "red"}), tolerates=["site"])


def test_a_gpu_from_the_sites_hook_is_not_hidden(hub, cluster):
    cluster.add(node("cpu"), t4())
    pod = hub.user("favoured").start({})
    assert pod["spec"]["nodeName"] == "t4"
    assert "NVIDIA_VISIBLE_DEVICES" not in env(pod)


def test_a_link_need_not_fill_in_the_sites_form(hub, cluster):
    cluster.add(t4())
    hub.catch_up()
    user = hub.user().log_in()
    assert user.follow_link("gpu_model=t4") is None
    assert (limits(user.pod), env(user.pod)["COLOUR"]) == ({GPU: "1"}, "none")


def test_the_profile_counts_even_if_the_sites_class_cannot_build_a_pod_before_start(hub, cluster):
    cluster.add(t4(resources={"cpu": "500m"}))
    hub.catch_up()
    assert "the server needs 1 CPU" in hub.user().refusal({"gpu_count": 1})


def test_a_hook_that_rules_out_the_gpus_nodes_gives_a_refusal(hub, cluster):
    cluster.add(t4())
    hub.catch_up()
    assert "the site's own changes to the pod" in hub.user("confined").refusal({"gpu_count": 1})
    hub.expect_free({"T4": 1})
