"""The pod that a request gives, and where the real scheduler puts it."""

import json

import pytest

from gpu_spawner.sandbox.objects import node, nvidia_node
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, priority_class, t4, v100
from tests.support.pods import assert_no_gpu, env, limits, tolerated

CONFIG = """
zones = {"nodeSelectorTerms": [
    {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"
]}
one_gpu = {"extra_resource_limits": {"nvidia.com/gpu": 1}}
c.KubeSpawner.image = "plain"
c.KubeSpawner.tolerations = [
    {"key": "nvidia.com/gpu", "operator": "Exists"},
    {"key": "nvidia-gpu", "operator": "Exists"},
    {"key": "dedicated", "value": "user"},
]
c.KubeSpawner.environment = {"NVIDIA_VISIBLE_DEVICES": "all"}
c.KubeSpawner.profile_list = [
    {"display_name": "Plain"},
    {"display_name": "Zoned", "kubespawner_override": {
        "image": "zoned",
        "extra_container_config": {"resources": {"limits": {"nvidia.com/gpu": 0, "cpu": 1}}},
        "extra_pod_config": {
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": zones}},
        },
    }},
    {"display_name": "Own T4", "kubespawner_override": {
        "extra_resource_limits": {"nvidia.com/gpu": "1"},
        "node_selector": {"nvidia.com/gpu.product": "Tesla-T4"},
        "tolerations": [],
    }},
    {"display_name": "Broken", "kubespawner_override": {"extra_pod_config": {"noSuchField": 1}}},
    {"display_name": "Counted", "profile_options": {"gpu_count": {"choices": {
        "1": {"display_name": "One", "kubespawner_override": one_gpu},
    }}}},
    {"display_name": "Typed", "profile_options": {"gpu_type": {"choices": {
        "none": {"display_name": "None", "kubespawner_override": {}},
        "t4": {"display_name": "T4", "kubespawner_override": one_gpu},
    }}}},
]
c.GPUSpawner.gpu_config = {
    "tolerate": ["nvidia-gpu=server:NoSchedule"],
    "resources": {"example.org/l40s": "L40S"},
    "pod": {"runtime_class": "nvidia", "shm_size": "2Gi", "override": {"environment": {"CUDA": "yes"}}},
    "models": {"a100": {"override": {"image": "cuda", "mem_guarantee": "32G"}}},
}
gpu_spawner.configure(c)
"""


@pytest.fixture(autouse=True)
def _runtime_class(cluster):
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    cluster.add({**kind, "metadata": {"name": "nvidia"}, "handler": "nvidia"})


@pytest.fixture
def fill(cluster, hub):
    def fill(*items):
        cluster.add(*items)
        hub.catch_up()

    return fill


def test_two_exclusive_a100s(hub, fill):
    fill(node("cpu"), v100(cards=8), a100("sliced", replicas=8), a100("whole"))
    pod = hub.user().start({"gpu_model": "a100", "gpu_count": 2})

    assert pod["spec"]["nodeName"] == "whole"
    assert limits(pod) == {GPU: "2"}
    assert tolerated(pod) == {GPU, "nvidia-gpu", "dedicated"}
    assert pod["spec"]["runtimeClassName"] == "nvidia"
    assert pod["spec"]["volumes"] == [
        {"name": "gpu-spawner-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    ]
    assert pod["spec"]["containers"][0]["image"] == "cuda"
    assert pod["spec"]["containers"][0]["resources"]["requests"]["memory"] == str(32 * 2**30)
    assert json.loads(pod["metadata"]["annotations"]["gpu-spawner/grant"]) == {
        "version": 1,
        "model": "A100-SXM4-40GB",
        "mode": "exclusive",
        "mig_profile": None,
        "memory_gb": 40,
        "shared": False,
        "resource": GPU,
        "count": 2,
    }
    assert (
        env(pod).items()
        >= {"GPU_SPAWNER_MODEL": "A100-SXM4-40GB", "GPU_SPAWNER_COUNT": "2", "CUDA": "yes"}.items()
    )
    assert not env(pod).keys() & {"NVIDIA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"}
    hub.expect_free({"A100-SXM4-40GB": 2, "A100-SXM4-40GB shared": 32, "V100-SXM2-16GB": 8})


def test_each_kind_lands_on_its_own_node_among_lookalikes(hub, fill):
    # The wrong nodes are the roomy ones, which the scheduler prefers.
    def gke(name, cpu, **labels):
        labels = {f"cloud.google.com/gke-{key.replace('_', '-')}": value for key, value in labels.items()}
        return node(name, {GPU: 4, "cpu": cpu}, {"cloud.google.com/gke-accelerator": "nvidia-l4", **labels})

    fill(
        gke("gke-whole", 2),
        gke("gke-shared", 64, gpu_sharing_strategy="time-sharing"),
        node("unlabelled", {GPU: 1, "cpu": 2}),
        node("eks", {GPU: 1, "cpu": 64}, {"node.kubernetes.io/instance-type": "g5.xlarge"}),
        node(
            "aks", {GPU: 1}, {"node.kubernetes.io/instance-type": "Standard_NC6s_v3"}, ["sku=gpu:NoSchedule"]
        ),
        node(
            "amd",
            {"amd.com/gpu": 1},
            {"amd.com/gpu.product-name": "AMD_Instinct_MI210"},
            ["amd.com/gpu:NoExecute"],
        ),
        node("site", {"example.org/l40s": 2}),
        a100("mig", slices={"1g.5gb": 2, "3g.20gb": 1}),
        nvidia_node("3070", "NVIDIA-GeForce-RTX-3070", 8192, resources={"cpu": 2}),
        nvidia_node("3070ti", "NVIDIA-GeForce-RTX-3070-Ti", 8192),
    )
    for options, name, resource in [
        ({"gpu_model": "L4"}, "gke-whole", GPU),
        ({"gpu_model": "L4", "gpu_mode": "shared"}, "gke-shared", GPU),
        ({"gpu_model": "NVIDIA-GPU"}, "unlabelled", GPU),
        ({"gpu_model": "a10g"}, "eks", GPU),
        ({"gpu_model": "v100"}, "aks", GPU),
        ({"gpu_model": "mi210"}, "amd", "amd.com/gpu"),
        ({"gpu_model": "l40s"}, "site", "example.org/l40s"),
        ({"gpu_mig_profile": "3g.20gb"}, "mig", "nvidia.com/mig-3g.20gb"),
        ({"gpu_model": "RTX-3070"}, "3070", GPU),
    ]:
        pod = hub.user().start(options)
        assert (pod["spec"]["nodeName"], limits(pod)) == (name, {resource: "1"})
        assert (env(pod).get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false") == (name == "gke-shared")


def test_a_cpu_server_right_after_a_gpu_server_has_nothing_of_it(hub, fill):
    fill(node("cpu"), a100())
    user = hub.user()
    user.start({"gpu_model": "a100"})
    user.stop()
    pod = user.start({"gpu_count": 0})

    assert_no_gpu(pod, tolerates=["dedicated"])
    assert pod["spec"]["nodeName"] == "cpu"
    assert pod["spec"]["containers"][0]["image"] == "plain"
    assert "CUDA" not in env(pod)


@pytest.mark.parametrize(
    "labels", [{}, {"node.kubernetes.io/instance-type": "g5.xlarge"}, {"nvidia.com/gpu.present": "true"}]
)
def test_a_cpu_server_prefers_a_busy_cpu_node_to_an_empty_untainted_gpu_node(hub, cluster, fill, labels):
    cluster.hold("cpu", {"cpu": 30, "memory": "200Gi"})
    fill(node("cpu"), node("gpu", {GPU: 1}, labels))
    assert hub.user().start()["spec"]["nodeName"] == "cpu"


def test_only_gpu_servers_reach_nodes_with_a_taint_in_tolerate(hub, cluster, fill):
    fill(v100(taints=["nvidia-gpu=server:NoSchedule"]))
    assert hub.user().start({"gpu_count": 1})["spec"]["nodeName"] == "v100"

    user = hub.user()
    user.ask({})
    eventually(lambda: "untolerated taint" in json.dumps(user.pod))
    cluster.add(node("cpu"))
    assert user.outcome() is None
    assert user.pod["spec"]["nodeName"] == "cpu"


def test_a_profile_that_overwrites_whole_fields_changes_neither_promise(hub, fill):
    fill(
        node("cpu", labels={"zone": "a"}),
        v100(cards=8, labels={"zone": "a"}),
        a100("in-b", labels={"zone": "b"}, resources={"cpu": 2}),
        a100("in-c", labels={"zone": "c"}),
    )
    user = hub.user()
    user.ask({"profile": "zoned", "gpu_model": "a100"})
    user.hear("With a GPU, this hub runs the image cuda in place of your profile's zoned.")
    assert user.outcome() is None
    pod = user.pod
    assert pod["spec"]["nodeName"] == "in-b"
    assert limits(pod) == {GPU: "1", "cpu": "1"}
    assert pod["spec"]["containers"][0]["image"] == "cuda"
    assert_no_gpu(hub.user().start({"profile": "zoned"}))


def test_a_profile_that_asks_for_a_gpu_is_a_gpu_server(hub, fill):
    fill(t4(), a100())
    user = hub.user().log_in()
    assert user.submit({"profile": "own-t4", "gpu_count": "0"}) is None

    assert user.pod["spec"]["nodeName"] == "t4"
    assert tolerated(user.pod) == {GPU, "nvidia-gpu"}
    assert env(user.pod).items() >= {"GPU_SPAWNER_MODEL": "T4", "CUDA": "yes"}.items()
    assert "NVIDIA_VISIBLE_DEVICES" not in env(user.pod)
    assert "The only T4 GPU is in use" in hub.user().refusal({"gpu_model": "t4"})


def test_a_profile_whose_nodes_do_not_exist_yet_waits_for_them(hub, cluster, fill):
    fill(node("cpu"))
    user = hub.user()
    user.ask({"profile": "own-t4"})
    eventually(lambda: "Unschedulable" in json.dumps(user.pod))
    cluster.add(t4())
    assert user.outcome() is None
    assert user.pod["spec"]["nodeName"] == "t4"


def test_a_choice_in_the_selector_replaces_the_profiles_request(hub, fill):
    fill(t4(), a100(slices={"1g.5gb": 1}))
    pod = hub.user().start({"profile": "own-t4", "gpu_model": "a100"})
    assert (pod["spec"]["nodeName"], limits(pod)) == ("a100", {"nvidia.com/mig-1g.5gb": "1"})


def test_a_profile_option_may_have_a_name_that_starts_with_gpu(hub, fill):
    fill(t4())
    user = hub.user().log_in()
    assert user.submit({"profile": "typed", "profile-option-typed--gpu_type": "t4", "gpu_count": "0"}) is None
    assert limits(user.pod) == {GPU: "1"}


def test_a_profile_option_with_the_name_of_one_of_our_keys(hub, fill):
    fill(t4())
    user = hub.user().log_in()
    assert "gpu_count is an option of this profile" in user.refusal({"profile": "counted", "gpu_count": 2})
    assert (
        user.submit({"profile": "counted", "profile-option-counted--gpu_count": "1", "gpu_count": "0"})
        is None
    )
    assert limits(user.pod) == {GPU: "1"}


def test_a_broken_profile_does_not_break_the_form(hub, fill):
    fill(t4())
    assert "1 of 1 free" in hub.user().log_in().form()


def test_a_placeholder_is_preempted(hub, cluster, fill):
    cluster.add(priority_class("placeholder", -10))
    fill(t4())
    cluster.hold("t4", {GPU: 1, "cpu": 32}, priorityClassName="placeholder")
    hub.catch_up()
    hub.expect_free({"T4": 1})
    assert hub.user().start({"gpu_model": "t4"})["spec"]["nodeName"] == "t4"
    hub.expect_free({"T4": 0})


def test_the_form_a_link_and_rest_give_the_same_pod(hub, fill):
    fill(a100(cards=8), v100())
    by_form, by_link, by_prefixed_link = (hub.user().log_in() for _ in range(3))
    assert (
        by_form.submit(
            {"gpu_model": " A100 ", "gpu_count": "2", "gpu_mode": "Exclusive", "gpu_mig_profile": ""}
        )
        is None
    )
    assert by_link.follow_link("gpu_model=a100&gpu_count=2&gpu_mode=exclusive") is None
    assert by_prefixed_link.follow_link("opt-gpu_model=a100&opt-gpu_count=2") is None
    by_rest = hub.user().start({"gpu_model": "a100", "gpu_count": "2"})

    for user in (by_form, by_link, by_prefixed_link):
        assert limits(user.pod) == limits(by_rest) == {GPU: "2"}
        assert user.pod["spec"]["affinity"] == by_rest["spec"]["affinity"]
    assert by_link.saved_options == {"gpu_count": 2, "gpu_model": "a100", "gpu_mode": "exclusive"}


def test_saved_options_are_replayed_and_judged_again(hub, cluster, fill):
    fill(node("cpu"), t4())
    user = hub.user().log_in()
    user.start({"gpu_model": "t4"})
    user.stop()
    assert limits(user.start()) == {GPU: "1"}
    user.stop()

    cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    assert "The only T4 GPU is in use" in user.refusal()

    assert user.submit({"gpu_count": "0"}) is None
    user.stop()
    assert_no_gpu(user.start(), tolerates=["dedicated"])
