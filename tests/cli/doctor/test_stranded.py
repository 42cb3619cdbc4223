import re

import yaml

from gpu_spawner.cli.doctor.checks import examine
from gpu_spawner.sandbox import objects
from tests.support.installations import survey
from tests.support.nodes import GPU, a100
from tests.support.simulation import Simulation

SLICE = "nvidia.com/mig-1g.5gb"
SLICED = a100("sliced", 4, slices={"1g.5gb": 16}, resources={"cpu": 64, "memory": "512Gi"})


def stranded(nodes, pods=(), per_gpu=None):
    config = {"models": {"A100": {"per_gpu": per_gpu}}}
    return examine(survey(nodes, pods, config))["stranded-gpus"]


def pod(name, node, amounts, **metadata):
    made = objects.pod(name, "hub", node, amounts)
    made["metadata"] |= metadata
    return made


def server(name, node, amounts):
    return pod(name, node, amounts, annotations={"hub.jupyter.org/username": name})


def daemon(node, amounts):
    return pod(f"logs-{node}", node, amounts, ownerReferences=[{"kind": "DaemonSet"}])


def test_five_large_servers_strand_eleven_slices_and_the_suggested_size_uses_all_sixteen():
    pods = [server(f"user{n}", "sliced", {SLICE: 1, "cpu": 12}) for n in range(5)]
    (finding,) = stranded([SLICED, a100(resources={"cpu": 128})], [*pods, daemon("sliced", {"cpu": 1})])
    assert finding.message == (
        "11 free A100-SXM4-40GB slice 1g.5gb GPUs cannot be used, for lack of CPU on the node."
    )
    assert (finding.nodes, finding.pods) == (("sliced",), tuple(f"hub/user{n}" for n in range(5)))
    config = yaml.safe_load(re.search("`(models.*?)`", finding.fix)[1])
    assert config == {"models": {"A100-SXM4-40GB": {"per_gpu": {"cpu": 27, "memory": "64G"}}}}
    world = Simulation(SLICED, config=config)
    world.hold("sliced", cpu=1)
    assert [world.ask(f"user{n}") for n in range(16)] == ["sliced"] * 16


def test_an_override_sizes_the_next_server_though_a_smaller_one_still_runs():
    pods = [server(f"user{n}", "sliced", {SLICE: 1, "cpu": 12 if n else 1}) for n in range(6)]
    assert stranded([SLICED], pods) == []
    config = {"models": {"A100": {"override": {"cpu_guarantee": 12, "mem_guarantee": "nonsense"}}}}
    (finding,) = examine(survey([SLICED], pods, config))["stranded-gpus"]
    assert finding.message.startswith("10 free A100-SXM4-40GB slice 1g.5gb GPUs cannot be used")


def test_a_node_that_has_room_for_its_free_gpus_or_has_none_free_raises_no_alarm():
    placeholder = pod("spare", "a100", {"cpu": 30}, labels={"component": "user-placeholder"})
    assert stranded([a100()], [placeholder], {"cpu": 8, "memory": "64G"}) == []
    assert stranded([a100()], [server("ada", "a100", {GPU: 4, "cpu": 32})]) == []
    assert stranded([a100()], [server("ada", "a100", {GPU: 1, "cpu": 16})]) == []
    assert stranded([a100()], [pod("job", "a100", {"cpu": 28})]) == []
    elsewhere = server("ada", "large", {GPU: 1, "cpu": 60})
    assert stranded([a100(), a100("large", 2, resources={"cpu": 128})], [elsewhere]) == []


def test_other_workloads_strand_gpus_too():
    jobs = [pod(f"job-{name}", name, {"memory": "140Gi"}) for name in "ab"]
    (finding,) = stranded([a100("a"), a100("b")], jobs, {"memory": "60G"})
    assert finding.message == "6 free A100-SXM4-40GB GPUs cannot be used, for lack of memory on the nodes."
    assert finding.pods == ("hub/job-a", "hub/job-b")
    assert finding.fix == "Keep pods that use no GPU off GPU nodes."
    (finding,) = stranded([a100()], [pod("job", "a100", {"cpu": "31500m"})])
    assert finding.message.startswith("4 free A100-SXM4-40GB GPUs cannot be used, for lack of CPU")


def test_a_floor_that_is_too_high_is_found_on_an_idle_cluster():
    (finding,) = stranded([a100()], [daemon("a100", {"cpu": "500m"})], {"cpu": 8})
    assert (finding.severity, finding.message) == (
        "warning",
        "By `per_gpu`, a node's A100-SXM4-40GB GPUs need 32 CPUs, and it has 31.5 CPUs for servers. "
        "They cannot all be used at once.",
    )
    assert "{cpu: 7, memory: 64G}" in finding.fix
    assert [each.severity for each in stranded([a100()], [], {"memory": "300G"})] == ["error"]
