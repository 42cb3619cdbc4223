"""Reservations that name their nodes by `node_selector`: the configuration's checks, and the commands."""

import json
from itertools import product

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.admission.placement import off_reserved_nodes
from gpu_spawner.cli.doctor.checks import examine
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.config.schema import ConfigError, parse_config
from gpu_spawner.k8s.selectors import REQUIRED, outside
from gpu_spawner.sandbox.objects import node
from tests.support.installations import survey
from tests.support.nodes import a100, t4
from tests.support.workloads import run, template_of, workload
from tests.support.world import World, user_pod


def reservation(name, lend=False, **selector):
    return {"name": name, "groups": [name], "node_selector": selector or {"owner": name}, "lend": lend}


CONFIG = {"reservations": [reservation("vision", lend=True), reservation("bio", lab="bio", room="1")]}
NODES = [
    a100("open", labels={"lab": "bio", "room": "2"}),
    a100("vision", labels={"owner": "vision"}, taints=[]),
    t4("bio", labels={"lab": "bio", "room": "1"}, taints=[]),
    node("cpu"),
]


def reach(pod):
    demand = read_demand(pod["spec"])
    return [each.name for each in World(*NODES).snapshot.nodes if demand.may_run_on(each)]


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from("12"), min_size=1), max_size=5))
def test_the_pins_outside_some_selectors_match_exactly_the_other_nodes(selectors):
    pins = list(outside(selectors))
    for values in product(["1", "2", "3", None], repeat=3):
        labels = {key: value for key, value in zip("abc", values, strict=True) if value}
        matching = sum(all(each.matches(labels) for each in pin) for pin in pins)
        assert matching == (not any(each.items() <= labels.items() for each in selectors))


@pytest.mark.parametrize(
    ("reservations", "problem"),
    [
        ([reservation("a") | {"taint": "x:NoSchedule"}], "[0]: it has both `node_selector` and `taint`"),
        ([reservation("a"), reservation("b", owner="a")], "[1]: its node_selector overlaps that of the"),
        ([reservation("a"), reservation("b", owner="a", room="1")], "[1]: its node_selector overlaps"),
        ([reservation("b", owner="a", room="1"), reservation("a")], "[1]: its node_selector overlaps"),
        ([reservation("a"), reservation("a", room="1")], "[1]: it has the name or the taint"),
        ([reservation(n, **{f"{n}1": "x", f"{n}2": "x"}) for n in "abcdef"], "too many labels"),
        ([reservation("a", **{f"k{n}": "x" for n in range(5000)})], "too many labels"),
    ],
)
def test_reservations_that_contradict_each_other_are_an_error(reservations, problem):
    with pytest.raises(ConfigError) as error:
        parse_config({"reservations": reservations})
    assert problem in str(error.value)


def test_a_selector_has_no_taint_to_clash_and_many_owners_need_few_terms():
    tainted = {"name": "b", "groups": [], "taint": "reserved=a:NoSchedule"}
    config = parse_config({"reservations": [reservation("a"), tainted]})
    assert config.reservation_of(config.reservations[1].toleration.as_taint()).name == "b"
    many = [reservation(f"r{n}", pool="gpu", owner=f"r{n}") for n in range(100)]
    config = parse_config({"tolerate": ["reserved"], "reservations": many})
    assert len(list(config.outside_reservations())) == 2


def test_a_pod_without_a_grant_keeps_off_other_groups_nodes_and_keeps_its_own_affinity():
    config, pod = parse_config(CONFIG), user_pod(tolerations=[{"operator": "Exists"}])
    assert reach(placed := off_reserved_nodes(pod, config)) == ["open", "cpu"]
    assert off_reserved_nodes(placed, config) == placed
    assert reach(off_reserved_nodes(pod, config, {"bio"})) == ["open", "bio", "cpu"]
    assert off_reserved_nodes(pod, config, {"bio", "vision"}) == pod
    term = {"matchExpressions": [{"key": "lab", "operator": "Exists"}]}
    pod["spec"]["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}
    assert reach(off_reserved_nodes(pod, config)) == ["open"]


def findings(nodes, config):
    results = examine(survey(nodes, (), config))
    return [f"{each.message} {each.fix}" for found in results.values() for each in found]


def test_doctor_asks_for_no_taint_and_finds_selectors_that_miss_or_overlap():
    assert findings(NODES, CONFIG) == []
    (found,) = findings(NODES, {"reservations": [*CONFIG["reservations"], reservation("vison")]})
    assert found == (
        "gpu_config.reservations[2].node_selector: it matches no GPU node, so nothing is reserved for vison. "
        "GPU nodes have owner=vision. Correct it, or run `kubectl label node NODE owner=vison`."
    )
    (found,) = findings([*NODES, t4(labels={"owner": "vision", "lab": "bio", "room": "1"})], CONFIG)
    assert found.startswith("Nodes are reserved for vision and bio at once")
    (found,) = findings(
        [*NODES, t4(labels={"owner": "vision"}, taints=["reserved=vision:NoSchedule"])], CONFIG
    )
    assert found.endswith("needs no taint. Run `gpu-spawner reserve vision --release`.")
    (found,) = findings(NODES[1:3], CONFIG)
    assert found.startswith("A server without a GPU has no node to run on: each is tainted, reserved")
    pool = {"model": "T4", "per_node": 1, "node_selector": {"room": "1"}}
    (found,) = findings(NODES, CONFIG | {"pools": [pool]})
    assert "its nodes are reserved for bio, but its new machines are offered to all" in found


@pytest.fixture
def command(tmp_path):
    def run_with_files(*arguments, config=CONFIG, stdin=None):
        (tmp_path / "nodes").write_text(json.dumps(NODES))
        (tmp_path / "config").write_text(json.dumps(config))
        return run(*arguments, "--from", tmp_path / "nodes", "--config", tmp_path / "config", stdin=stdin)

    return run_with_files


def test_inject_keeps_a_workload_on_or_off_the_selected_nodes_and_leaves_its_size(command):
    def inject(item, *options):
        config = CONFIG | {"models": {"A100": {"per_gpu": {"cpu": 100}}}}
        result = command("inject", "-", *options, config=config, stdin=json.dumps(item))
        assert result.exit_code == 0, result.stderr
        return yaml.safe_load(result.stdout)

    ours = inject(workload("Job"), "--reservation", "vision")
    assert reach(template_of(ours)) == ["vision"]
    assert "cpu" not in read_demand(template_of(ours)["spec"]).requests
    assert reach(template_of(inject(ours, "--model", "a100"))) == ["open"]
    assert reach(template_of(without := inject(ours, "--count", "0"))) == ["cpu"]
    assert inject(without, "--reservation", "vision") == ours
    config = {"reservations": [reservation("nobody")]}
    result = command("inject", "-", "--reservation", "nobody", config=config, stdin=json.dumps(ours))
    assert "no GPU node matches the node_selector of the reservation nobody" in result.stderr


def test_inventory_says_whose_a_node_is_and_what_comes_with_a_gpu(command):
    lines = command("inventory", config=CONFIG | {"models": {"A100": {"per_gpu": {"cpu": 8}}}}).stdout
    assert lines.splitlines()[2:] == [
        "A server gets at least 8 CPUs with each A100-SXM4-40GB.",
        "",
        "These GPUs are simulated.",
        "",
        "Hidden GPU nodes:",
        "  bio (1 T4) is reserved for bio",
        "  vision (4 A100-SXM4-40GB) is reserved for vision, which lends it",
    ]
    lines = command("inventory", config={"models": {"T4": {"per_gpu": {"cpu": 80}}}}).stdout
    assert lines.endswith("  bio (1 T4) has less CPU or memory than `per_gpu` asks for\n")
