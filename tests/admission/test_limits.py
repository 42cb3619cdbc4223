import pytest

from gpu_spawner.admission.limits import allowance_of
from gpu_spawner.config.schema import ConfigError, parse_config
from tests.support.nodes import GPU, a100, t4, v100
from tests.support.world import World, user_pod

RULES = {
    "limits": [
        {"max_gpus": 1, "modes": ["shared", "mig"], "models": "T4"},
        {"groups": ["research", "vision"], "max_gpus": 4, "modes": "Exclusive", "group_max_gpus": 16},
        {"groups": "vision", "models": "any", "group_max_gpus": 6},
        {"users": ["Guest", 1234], "max_gpus": 0},
    ]
}
NODES = (a100(), v100(), t4(), t4("t4-shared", replicas=4))


@pytest.mark.parametrize(
    ("user", "groups", "expected"),
    [
        ("ada", [], (1, ["T4"], ["shared", "mig"], {})),
        ("ada", ["research", "other"], (4, ["T4"], ["exclusive"], {"research": 16})),
        ("ada", ["research", "vision"], (4, None, ["exclusive"], {"research": 16, "vision": 6})),
        ("guest", ["research"], (0, ["T4"], ["exclusive"], {"research": 16})),
        ("1234", [], (0, ["T4"], ["shared", "mig"], {})),
    ],
)
def test_the_later_rule_wins_key_by_key(user, groups, expected):
    found = allowance_of(user, groups, parse_config(RULES))
    assert (found.max_gpus, found.models, found.modes, found.group_caps) == expected


def test_a_rule_for_an_empty_list_of_groups_is_nobodys():
    assert allowance_of("ada", ["a"], parse_config({"limits": [{"groups": [], "max_gpus": 0}]})).most is None


def test_only_what_the_user_may_have_is_offered():
    def offers(**who):
        found = World(*NODES, config=RULES, **who).offers
        return [(offer.gpu.model[:4], offer.gpu.mode, offer.max_count, offer.max_free) for offer in found]

    assert offers() == [("T4", "shared", 1, 1)]
    assert offers(user="guest") == []
    assert offers(groups=["vision"], held=1)[0] == ("A100", "exclusive", 4, 3)
    assert offers(groups=["vision"], group_held={"vision": 7})[0] == ("A100", "exclusive", 4, 0)


@pytest.mark.parametrize(
    ("who", "options", "message"),
    [
        (
            {"user": "guest"},
            {"count": 1},
            "You may not use GPUs on this hub. Start without one, or ask your admin.",
        ),
        ({}, {"count": 2}, "This server asks for 2 GPUs, but your limit is 1."),
        (
            {"held": 1},
            {"count": 1},
            "Your limit is 1 GPU at a time, and your other servers have 1. Stop one of them first.",
        ),
        (
            {"groups": ["research", "vision"], "group_held": {"vision": 5}},
            {"count": 2},
            "The limit of your group vision is 6 GPUs at a time, and its members have 5. "
            "This server asks for 2.",
        ),
        (
            {},
            {"model": "a100"},
            "Your limit allows only T4 GPUs with shared or MIG access, so you may not have this "
            "A100-SXM4-40GB GPU. Free now: 4 shared T4.",
        ),
    ],
)
def test_a_refusal_names_the_limit(who, options, message):
    refusal = World(*NODES, config=RULES, **who).ask(**options)
    assert (refusal.reason, refusal.message) == ("limit", message)


def test_a_request_for_any_gpu_gets_one_that_is_allowed():
    world = World(*NODES, config=RULES)
    assert world.reach(world.ask(count=1)) == ["t4-shared"]


def test_a_profiles_own_request_is_narrowed_to_the_users_models_or_refused():
    def world(limit, count=1, **spec):
        return World(*NODES, config={"limits": [limit]}, pod=user_pod({GPU: count}, **spec))

    narrowed = world({"models": ["V100", "T4"], "modes": ["exclusive"]})
    assert narrowed.reach(narrowed.adopt()) == ["v100", "t4"]
    assert world({"max_gpus": 2}).adopt().pins == ()
    assert world({"max_gpus": 2}, count=3).adopt().reason == "limit"
    assert (
        world({"models": ["T4"]}, nodeSelector={"kubernetes.io/hostname": "a100"}).adopt().reason == "limit"
    )
    assert world({"models": ["T4"]}, nodeSelector={"pool": "not-started-yet"}).adopt().reason == "limit"


POOL = {"model": "T4", "per_node": 1, "node_selector": {"pool": "t4"}}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"limits": [{"max_gpu": 1}]}, "limits[0].max_gpu: unknown key; the nearest valid one is max_gpus"),
        ({"limits": [{"max_gpus": -1}]}, "limits[0].max_gpus: should be greater than or equal to 0"),
        ({"limits": [{"max_gpus": True}]}, "limits[0].max_gpus: should be a number"),
        ({"limits": [{"modes": ["whole"]}]}, "limits[0].modes[0]: should be 'exclusive', 'shared' or 'mig'"),
        ({"limits": [{"max_gpus": 1, "default_gpus": 2}]}, "limits[0]: default_gpus is more than max_gpus"),
        ({"limits": [{"users": ["a"], "group_max_gpus": 2}]}, "limits[0]: group_max_gpus needs groups"),
        ({"max_wait": 30}, "max_wait: '30' is not a duration: write it as 40s, 15m or 2h"),
        ({"max_wait": "0s"}, "max_wait: 0s must be more than 0s"),
        ({"reservations": [{"name": "a"}]}, "reservations[0].groups: this key is required"),
        (
            {"reservations": [{"name": "a", "groups": [], "taint": "nvidia.com/gpu=a:NoSchedule"}]},
            "reservations[0]: every GPU pod tolerates nvidia.com/gpu",
        ),
        (
            {"tolerate": ["reserved"], "reservations": [{"name": "a", "groups": []}]},
            "reservations[0]: `tolerate` covers its taint",
        ),
        (
            {"reservations": [{"name": "a", "groups": []}, {"name": "b", "groups": [], "taint": "reserved"}]},
            "reservations[1]: it has the name or the taint of the earlier reservation a",
        ),
        (
            {"pools": [{**POOL, "node_selector": {}}]},
            "pools[0].node_selector: it cannot be empty",
        ),
        ({"pools": [{**POOL, "mode": "mig"}]}, "pools[0]: mode mig needs mig_profile"),
        (
            {"pools": [{**POOL, "resource": "example.com/x"}]},
            "pools[0].resource: not a vendor's GPU resource",
        ),
        (
            {"pools": [{**POOL, "node_selector": {"pool": name}, "max_nodes": 5001} for name in "ab"]},
            "pools: max_nodes adds up to 10,002, and the most is 10,000",
        ),
        ({"pools": [POOL, POOL]}, "pools[1]: an earlier pool has the same node_selector"),
    ],
)
def test_a_bad_value_is_named_with_its_place(config, problem):
    with pytest.raises(ConfigError) as error:
        parse_config(config)
    assert str(error.value).startswith(f"gpu_config.{problem}")


@pytest.mark.parametrize(("text", "seconds"), [("40s", 40), (" 15M ", 900), ("1h30m", 5400), ("0.5 s", 0.5)])
def test_durations(text, seconds):
    assert parse_config({"max_wait": text}).max_wait == seconds
