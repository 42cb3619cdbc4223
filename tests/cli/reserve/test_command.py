import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.cli.reserve.command import _print_pods
from gpu_spawner.cluster.servers import summarize_pod
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.taints import Taint
from gpu_spawner.kube.client import Cluster
from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.cluster import GPU_RULES
from tests.support.nodes import GPU, a100, v100

GPU_TAINT = {"key": GPU, "value": "present", "effect": "NoSchedule"}
THREE = ("--model", "a100", "--gpus", "3")


@pytest.fixture
def reserve(cluster):
    cluster.add(a100("one", 2), a100("two", 2), v100())

    def run(*arguments, answer=None, kubeconfig=cluster.sandbox.control_plane.kubeconfig):
        return CliRunner().invoke(main, ["reserve", *arguments, "--kubeconfig", str(kubeconfig)], answer)

    return run


def taints(cluster):
    return {
        node["metadata"]["name"]: node["spec"]["taints"][1:]
        for node in cluster.api.get("/api/v1/nodes")["items"]
    }


def test_it_shows_who_is_there_asks_taints_evicts_nothing_and_can_be_undone(reserve, cluster):
    server = objects.pod("jupyter-ada", "elsewhere", "two", {GPU: 1})
    server["metadata"]["annotations"] = {"hub.jupyter.org/username": "ada"}
    cluster.add(server)
    before = cluster.api.get("/api/v1/nodes/two")
    for result in (
        reserve("class", *THREE, "--dry-run"),
        reserve("class", *THREE, answer="n\n"),
        reserve("class", *THREE),
    ):
        assert "3 a100 GPUs can be had. These nodes have 4, of which 3 are free now" in result.stdout
        assert ["two", "elsewhere/jupyter-ada", "ada", "1"] in [
            line.split() for line in result.stdout.splitlines()
        ]
        assert taints(cluster) == {"one": [], "two": [], "v100": []}

    assert reserve("class", *THREE, answer="y\n").exit_code == 0
    ours = [{"key": "reserved", "value": "class", "effect": "NoSchedule"}]
    assert "already" in reserve("class", *THREE).stderr
    assert taints(cluster) == {"one": ours, "two": ours, "v100": []}
    assert (
        "deletionTimestamp"
        not in cluster.api.get("/api/v1/namespaces/elsewhere/pods/jupyter-ada")["metadata"]
    )
    assert [line.split()[:2] for line in reserve("--list").stdout.splitlines()[1:]] == [
        ["class", "one"],
        ["class", "two"],
    ]
    assert "one is reserved for class" in reserve("other", *THREE).stderr

    assert reserve("class", "--release", "--dry-run").stdout == "Would release one.\nWould release two.\n"
    assert reserve("class", "--release").stdout == "Released one.\nReleased two.\n"
    after = cluster.api.get("/api/v1/nodes/two")
    assert (after["spec"], after["metadata"]["labels"]) == (before["spec"], before["metadata"]["labels"])


def test_the_taint_comes_from_the_configuration_and_releasing_needs_none(reserve, cluster, tmp_path):
    config = tmp_path / "gpu.yaml"
    config.write_text(
        "reservations: [{name: a, groups: [x], taint: team=a}, {name: b, groups: [x], taint: 'b:NoExecute'}]"
    )
    assert "would evict" in reserve("b", *THREE, "--config", str(config), "--yes").stderr
    assert "has no reservation named 'c'" in reserve("c", *THREE, "--config", str(config)).stderr
    reserve("a", "--model", "v100", "--gpus", "1", "--config", str(config), "--yes")
    assert taints(cluster)["v100"] == [{"key": "team", "value": "a", "effect": "NoSchedule"}]
    reserve("a", "--release")
    assert taints(cluster)["v100"] == []


def test_a_node_that_kubectl_tainted_is_listed_and_released(reserve, cluster, tmp_path):
    cluster.add(
        a100("usual", taints=["reserved=class:NoSchedule"]),
        a100("custom", taints=["team=a:NoSchedule"]),
        a100("renamed", taints=["reserved=b:NoSchedule"]),
    )
    config = tmp_path / "gpu.yaml"
    config.write_text(
        "reservations: [{name: a, groups: [x], taint: team=a}, {name: lab, groups: [x], taint: reserved=b}]"
    )

    def listed(*arguments):
        return [line.split()[:2] for line in reserve("--list", *arguments).stdout.splitlines()[1:]]

    assert listed() == [["b", "renamed"], ["class", "usual"]]
    assert listed("class") == [["class", "usual"]]
    assert listed("--config", str(config)) == [["a", "custom"], ["class", "usual"], ["lab", "renamed"]]
    assert reserve("class", "--release").stdout == "Released usual.\n"
    assert listed() == [["b", "renamed"]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ("a", "--model", "a100", "--gpus", "5"),
            "5 a100 GPUs cannot be had: the nodes that can be reserved have 4.",
        ),
        (("a", "--model", "h100", "--gpus", "1"), "no node has a GPU that matches 'h100'"),
        (("a b", *THREE), "cannot be a label's value"),
        (("a", "--model", "a100"), "give --model and --gpus"),
        (("--release",), "give the reservation's NAME"),
    ],
)
def test_what_cannot_be_done_is_said_plainly(reserve, arguments, words):
    result = reserve(*arguments, "--yes")
    assert isinstance(result.exception, SystemExit)
    assert words in result.stderr


def test_daemon_sets_are_not_listed_and_are_named_if_the_taint_would_shut_them_out(capsys):
    def daemon(name, **spec):
        pod = objects.pod(f"{name}-1", "elsewhere", "one", {}, **spec)
        pod["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": name}]
        return summarize_pod(pod)

    _print_pods([daemon("logs"), daemon("plugin", tolerations=[])], Taint("reserved", "a"), GpuConfig())
    printed = capsys.readouterr()
    assert printed.out == "\nNobody is running on them.\n"
    assert printed.err.endswith("could not replace a pod there: plugin.\n")


def test_the_hubs_account_may_not_write_to_nodes(reserve, sandbox):
    result = reserve("a", *THREE, "--yes", kubeconfig=sandbox.hub_account("reader", GPU_RULES))
    assert "cannot change node one" in result.stderr


def test_a_taint_that_someone_adds_meanwhile_is_kept(reserve, cluster):
    theirs, ours = ({"key": key, "effect": "NoSchedule"} for key in ("theirs", "ours"))

    def patch_for(node):
        if theirs not in node["spec"]["taints"]:
            cluster.api.patch("/api/v1/nodes/one", {"spec": {"taints": [GPU_TAINT, theirs]}})
        return {"spec": {"taints": [*node["spec"]["taints"], ours]}}

    Cluster(str(cluster.sandbox.control_plane.kubeconfig)).edit_node("one", patch_for)
    assert taints(cluster)["one"] == [theirs, ours]


def test_a_reservation_by_node_selector_is_listed_and_never_tainted(reserve, cluster):
    def with_config(*arguments):
        config = (
            "reservations: [{name: lab, groups: a, lend: true, node_selector: {kubernetes.io/hostname: one}}]"
        )
        return reserve(*arguments, "--config", "-", answer=config)

    for result in (with_config("lab", *THREE, "--yes"), with_config("lab", "--release")):
        assert result.exit_code == 1
        assert "its nodes are those with kubernetes.io/hostname=one, and they need no taint" in result.stderr
    assert taints(cluster) == {"one": [], "two": [], "v100": []}
    (row,) = with_config("--list").stdout.splitlines()[1:]
    assert " ".join(row.split()) == "lab one 2 A100-SXM4-40GB not needed a (lends)"

    # A site that moves from a taint to a selector takes the taint off in the usual way.
    assert reserve("lab", *THREE, "--yes").exit_code == 0
    assert with_config("lab", "--release").stdout == "Released one.\nReleased two.\n"
    assert taints(cluster) == {"one": [], "two": [], "v100": []}
