"""Whatever a parser is given, the result is a value or its own error. benchmarks/fuzz.py runs for longer."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_spawner.cluster.annotations import GRANT_ANNOTATION, GROUPS_ANNOTATION
from gpu_spawner.cluster.dra import read_allocation
from gpu_spawner.cluster.servers import read_server
from gpu_spawner.config.schema import ConfigError, parse_config
from gpu_spawner.files import load_config
from gpu_spawner.hub.pending import explain_rejection
from gpu_spawner.k8s.documents import InputError, parse_documents
from gpu_spawner.k8s.quantity import parse_amounts
from gpu_spawner.k8s.taints import QUALIFIED_NAME, Toleration
from tests.support.damage import MARKUP, damaged
from tests.support.nodes import GPU, dra_node, priority_class, t4
from tests.support.parsers import PARSERS
from tests.support.workloads import run, workload
from tests.support.world import World, job

TEXT = st.text("ay1e.~:-#&*!'\" \n\t\0\xe9\U0001f600", max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | TEXT
TREES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


@pytest.mark.parametrize("parser", PARSERS.values(), ids=PARSERS)
@settings(max_examples=60)
@given(random=st.randoms(use_true_random=True))
def test_damaged_input_gives_a_value_or_the_parsers_own_error(parser, random):
    parser.survives(damaged(random.choice(parser.samples), random))


@pytest.mark.parametrize("parser", PARSERS.values(), ids=PARSERS)
def test_the_input_is_good_before_it_is_damaged(parser):
    assert all(map(parser.survives, parser.samples))


@settings(max_examples=60)
@given(TREES)
def test_yaml_and_json_read_as_they_were_written(tree):
    for text in (yaml.safe_dump({"a": tree}), json.dumps({"a": tree})):
        assert parse_documents(text) == [{"a": tree}]


@settings(max_examples=60)
@given(st.integers(0, 2**62))
def test_a_quantity_is_exact_in_each_spelling(n):
    spellings = {"cpu": f"{n}m", "a": f"{n}Ki", "b": f"{n}k", "c": f"{n}e3", "d": f"{n}.001"}
    assert parse_amounts(spellings) == {"cpu": n, "a": n * 1024, "b": n * 1000, "c": n * 1000, "d": n + 1}


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(0, 999), st.integers(1, 999))
def test_a_duration_is_the_sum_of_its_parts(h, m, s):
    assert parse_config({"max_wait": f"{h}h {m}M{s}s"}).max_wait == h * 3600 + m * 60 + s


@settings(max_examples=30)
@given(
    st.from_regex(QUALIFIED_NAME, fullmatch=True, alphabet="aZ0._-/"),
    st.sampled_from(["", "=a", ":noexecute"]),
)
def test_a_taint_reads_back_from_its_spelling(key, rest):
    taint = Toleration.parse(key + rest).as_taint()
    assert (taint.key, Toleration.parse(str(taint)).as_taint()) == (key, taint)


def nested(levels):
    return '{"a":' * levels + "1" + "}" * levels


def aliased(levels, link="[*a{}]"):
    return "a1: &a1 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.format(n)}\n" for n in range(1, levels - 1))


@pytest.mark.parametrize(
    "text", [nested, lambda n: f"# YAML\n{nested(n)}", aliased, lambda n: aliased(n, "{{<<: *a{}}}")]
)
def test_the_limit_of_nesting_is_100_levels_however_they_are_written(text):
    assert len(parse_documents(text(100))) == 1
    with pytest.raises(InputError, match="nested more than 100 levels"):
        parse_documents(text(101))


def test_a_long_text_cannot_be_multiplied_by_aliases():
    with pytest.raises(InputError, match="aliases expand"):
        parse_documents(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]")


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int ''", "!!float x", "0b_"])
def test_a_value_that_is_not_what_its_tag_says_is_refused_with_its_line(value):
    with pytest.raises(InputError, match=r"line 2: not valid YAML: '\w*' is no (bool|int|float)"):
        parse_documents(f"a: 1\nb: {value}")


def test_yaml_gives_only_what_json_has():
    long = "1" + ":1" * 200_000
    text = f"[!!set {{a}}, !!binary YQ==, !!omap [a: 1], {long}, 0x10, 1.5, no]"
    assert parse_documents(text) == [[{"a": None}, "YQ==", [{"a": 1}], long, 16, 1.5, False]]


def test_a_configuration_has_limits_even_as_a_dict():
    endless = {}
    endless["pod"] = endless
    pool = {"model": "T4", "per_node": 1, "node_selector": {"pool": "a"}}
    for config, message in (
        (endless, "nested more than 100 levels"),
        ({"tolerate": ["a"] * 20_000}, "more than 20,000 values"),
        ({"pools": [pool] * 501}, "gpu_config.pools: it has more than 500 entries"),
    ):
        with pytest.raises(ConfigError, match=message):
            parse_config(config)
    for config in ({"pools": [pool] * 500}, {f"key{n}": 1 for n in range(1000)}):
        with pytest.raises(ConfigError) as error:
            parse_config(config)
        assert len(error.value.problems) == 20


def test_a_whole_number_may_have_a_point():
    config = parse_config({"max_waiting": 3.0, "sharing": [{"name": "all", "replicas": 4.0}]})
    assert (config.max_waiting, config.sharing[0].replicas) == (3, {"gpu": 4})


def test_a_missing_key_has_the_line_of_its_entry(tmp_path):
    (path := tmp_path / "gpu.yaml").write_text("watch: cluster\nreservations:\n- name: course\n")
    with pytest.raises(
        InputError, match=r"line 3: gpu_config.reservations\[0\].groups: this key is required"
    ):
        load_config(path)


def test_manifests_have_a_limit_of_size():
    result = run("inject", "-", "--count", 0, stdin=b"#" * (32 * 2**20 + 1))
    assert result.stderr == "Error: standard input: larger than the limit of 32 MiB\n"


def test_a_repeated_key_is_written_once():
    pod = "kind: Pod\napiVersion: v1\n" + "spec:\n" * 50 + "  containers:\n  - name: main\n"
    text = run("inject", "-", "--count", 0, stdin=pod).stdout
    assert text.count("value: void") == 1
    assert yaml.safe_load(text)["spec"]["containers"][0]["env"][0]["value"] == "void"


def test_a_model_of_endless_words_is_cut_and_can_be_asked_for():
    world = World(t4(labels={"nvidia.com/gpu.product": "T4-" + "x-" * 5000}))
    assert len(world.ask(model="t4").gpu.model) <= 200


def test_a_node_whose_kind_is_mistyped_is_not_passed_over():
    assert World({**t4(), "kind": " node "}, {"kind": "Service"}).free == 1
    with pytest.raises(InputError, match=r"'Node\.' is not a kind"):
        World({**t4(), "kind": "Node."})


def test_numbers_for_names_in_a_dump_read_as_text():
    node, devices = dra_node("7")
    node["metadata"]["name"] = devices["spec"]["nodeName"] = 7
    world = World(node, devices, priority_class(1, 5))
    assert (sum(offer.free for offer in world.offers), list(world.snapshot.priorities)) == (3, ["1"])


@pytest.mark.parametrize(
    "damage", ["{", "7", "[1]", "{}", f'{{"resource": "{GPU}", "model": 1}}', "[" * 9999], ids=len
)
def test_a_server_with_damaged_annotations_still_counts(damage):
    pod = job("t4", {GPU: 2})
    ours = dict.fromkeys((GRANT_ANNOTATION, GROUPS_ANNOTATION), damage)
    pod["metadata"]["annotations"] = {"hub.jupyter.org/username": "ada", **ours}
    server = read_server(pod, ())
    assert (server.user, server.gpus, server.grant, server.groups) == ("ada", 2, None, ())


def test_a_claims_pool_and_device_read_as_text_like_those_of_a_slice():
    results = [{"driver": "gpu.nvidia.com", "pool": 7, "device": {}}]
    claim = {"metadata": {}, "status": {"allocation": {"devices": {"results": results}}}}
    assert [hold.device for hold in read_allocation(claim).holds] == [("7", "{}")]


def test_a_quota_message_that_cannot_be_read_is_passed_on():
    message = "exceeded quota: q, requested: cpu=lots, used: cpu=1, limited: cpu=1"
    explanation = explain_rejection(message)
    assert (explanation.raw, explanation.outlook) == (message, "hopeless")


def test_a_malformed_hub_address_is_refused():
    assert "--hub must be an address" in run("usage", "--hub", "https://example.org[").stderr


def test_names_from_files_stay_text_in_a_terminal(tmp_path):
    name = f"{MARKUP}\ud800"
    cordoned = {**t4(name), "spec": {"unschedulable": True}}
    files = {
        "dump": [t4(), cordoned, t4("odd", resources={f"nvidia.com/mig-{name}": 1})],
        "bad-dump": [t4(name, resources={"cpu": "x"})],
        "config": {"resources": {GPU: MARKUP}},
        "bad-config": {"models": {MARKUP: {"lable": "x"}}},
        "job": workload("Job", name),
    }
    for file, content in files.items():
        (tmp_path / file).write_text(json.dumps(content))
    for command in (
        "inventory --from {0}/dump --config {0}/config",
        "inventory --from {0}/bad-dump",
        "inventory --from {0}/dump --config {0}/bad-config",
        "inject {0}/job --count 0",
    ):
        result = run(*(word.format(tmp_path) for word in command.split()))
        said = result.stderr if command.startswith("inject") else result.output
        assert "<img src=x>&\"'[bold] ]0;title  2J" in said
        assert said.replace("\n", "").isprintable()
