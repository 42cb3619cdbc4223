"""`step`, with a made-up clock."""

from dataclasses import replace

import pytest

from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims import joining, rules
from gpu_spawner.claims.claim import Claim
from gpu_spawner.sandbox import objects
from tests.support.nodes import GPU, a100, t4
from tests.support.simulation import Simulation, chosen

RESERVED = [f"{GPU}=present:NoSchedule", "reserved=lab:NoSchedule"]
LAB = {"reservations": [{"name": "lab", "groups": ["lab"]}]}
POOL = {"model": "A10G", "per_node": 1, "max_nodes": 1, "startup": "15m", "node_selector": {"pool": "a10g"}}


def eights(names="abc"):
    return [a100(name, 8) for name in names]


def full_t4(**settings):
    world = Simulation(t4(), **settings)
    world.hold("t4", gpus=1)
    return world


@pytest.mark.parametrize(
    ("used", "counts", "nodes"),
    [
        ({}, [1, 1, 1, 8, 8], "aaabc"),
        ({"b": 5, "c": 7}, [1, 2, 1, 4], "cbba"),
        ({"a": 6, "b": 4}, [3, 2, 8], "bac"),
    ],
)
def test_whole_gpus_go_to_the_fullest_node_that_fits(used, counts, nodes):
    world = Simulation(*eights())
    for node, gpus in used.items():
        world.hold(node, node, gpus=gpus)
    assert "".join(world.ask(f"user{n}", count) for n, count in enumerate(counts)) == nodes


def test_a_node_that_lacks_memory_is_no_fit():
    world = Simulation(*eights("ab"))
    world.hold("a", gpus=7, memory="250Gi")
    assert (world.ask("large", needs={"memory": "10Gi"}), world.ask("small")) == ("b", "a")


def test_slices_are_packed_and_shares_are_spread():
    world = Simulation(
        *(a100(name, 1, slices={"1g.5gb": 7}) for name in "ab"), t4("c", replicas=4), t4("d", 2, replicas=4)
    )
    assert [world.ask(f"slice{n}", mode="mig") for n in range(3)] == ["a", "a", "a"]
    assert [world.ask(f"share{n}", mode="shared") for n in range(6)] == ["c", "d", "d", "c", "d", "d"]


def test_claims_that_have_not_landed_are_packed_too():
    world = Simulation(*eights("ab"))
    world.lands_at_once = False
    for n in range(9):
        world.ask(f"user{n}")
    assert "".join(claim.granted.grant.host for claim in world.claims.values()) == "aaaaaaaab"
    assert world.free == 7


def test_a_grant_changes_the_ranking_for_the_rest_of_its_step():
    # "six" can run only on the large node, and leaves it as the fullest for "last", though not for "first".
    world = Simulation(a100("large", 8), a100("small", 4))
    world.coverage = "none"
    for name, gpus in (("large", 8), ("small", 4)):
        world.hold(name, name, gpus=gpus)
    for name, count in (("first", 1), ("six", 6), ("last", 1)):
        world.wait(name, count)
    for name in ("large", "small"):
        world.stop(name)
    world.coverage = "all"
    _, transitions = rules.step(world.claims, world.snapshot, world.allowance, world.config, world.now)
    first, six, last = (claim for _, claim in transitions)
    assert (first.node, six.node, last.standing.keeps[0].node.name) == ("small", "large", "large")


def test_the_line_goes_in_order_and_another_model_is_not_held_up():
    world = Simulation(a100(cards=2), t4())
    world.hold("a100", "one", gpus=1)
    world.hold("a100", "two", gpus=1)
    world.hold("t4", gpus=1)
    for name, count, model in (("large", 2, "a100"), ("small", 1, "a100"), ("other", 1, "t4")):
        world.wait(name, count, model=model)
    assert world.line == {"large": 1, "small": 2, "other": 1}
    world.stop("one")
    world.stop("job")
    assert world.line == {"large": 1, "small": 2}
    assert world.ask("newcomer") == "taken"
    world.stop("two")
    assert (world.state("large"), world.line) == ("a100", {"small": 1})


def test_a_waiter_who_lacks_only_memory_keeps_one_gpu():
    world = Simulation(*eights())
    for name, memory in zip("abc", ("200Gi", "100Gi", "200Gi"), strict=True):
        world.hold(name, name, memory=memory)
    assert world.wait("hungry", needs={"memory": "200Gi"}) == "waiting"
    assert world.free == 23
    # Memory that comes free on its node is kept for it too.
    assert [world.ask(name, 8, needs={"memory": "1Gi"}) for name in "xyz"] == ["a", "c", "taken"]
    assert world.ask("modest", needs={"memory": "1Gi"}) == "no_room"
    world.stop("b")
    assert world.state("hungry") == "b"


def test_each_waiter_keeps_only_what_it_needs_on_the_node_closest_to_fitting():
    world = Simulation(*eights())
    for name, gpus in zip("abc", (7, 5, 6), strict=True):
        world.hold(name, name, gpus=gpus)
    world.wait("first", 4)
    assert world.free == 3
    world.wait("second", 4)
    assert world.free == 1
    world.lands_at_once = False
    world.ask("small")
    demand = world.claims["small"].demand
    assert [node.name for node in world.nodes if demand.may_run_on(node)] == ["a"]


def test_a_stream_of_small_requests_cannot_starve_a_large_one():
    world = Simulation(*eights("ab"), config={"max_waiting": 100})
    for n in range(16):
        world.ask(f"user{n}")
    world.wait("large", 8)
    for n in (0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7):
        assert world.state("large") == "waiting"
        world.stop(f"user{n}")
        world.wait(f"later{n}")
    assert world.state("large") == "a"
    assert len([claim for claim in world.claims.values() if claim.node == "b"]) == 8


@pytest.mark.parametrize("stuck", ["a", "ab"])
def test_a_large_request_does_not_starve_behind_nodes_that_never_empty(stuck):
    world = Simulation(*eights("c"), config={"max_waiting": 100})
    running = [f"user{n}" for n in range(8)]
    for name in running:
        world.ask(name)
    world.set_nodes(*eights(stuck + "c"))
    for node in stuck:
        world.hold(node, node, gpus=1)
    world.wait("large", 8)
    for n in range(30):
        world.advance(60)
        if world.state("large") == "waiting":
            if running:
                world.stop(running.pop(0))
            running += [name] if world.ask(name := f"later{n}") != "taken" else []
    assert world.state("large") == "c"


@pytest.mark.parametrize(("seconds", "state"), [(1799, "waiting"), (1800, "timed_out")])
def test_a_wait_ends_at_its_deadline(seconds, state):
    world = full_t4()
    world.wait("ada")
    world.advance(seconds)
    assert world.state("ada") == state


@pytest.mark.parametrize(
    ("config", "options", "state", "words"),
    [
        ({}, {}, "taken", "The only T4 GPU is in use."),
        ({"max_waiting": 0}, {"wait": True}, "line_full", "This hub has no line."),
        ({}, {"wait": True, "may_linger": False}, "line_full", "The line is full, with 0 waiting."),
        ({}, {"wait": True, "model": "h100"}, "impossible", "no GPU that matches"),
        ({"limits": [{"max_gpus": 0}]}, {"wait": True}, "limit", "may not use GPUs"),
        ({"pools": [POOL]}, {"may_linger": False}, "line_full", "Too many servers are waiting"),
    ],
)
def test_who_is_refused_at_once(config, options, state, words):
    world = full_t4(config=config)
    assert world.ask("ada", **options) == state
    assert words in world.ended["ada"].refusal.message


def test_a_waiter_gets_time_for_a_machine_though_the_line_is_full():
    world = Simulation(config={"pools": [POOL], "max_waiting": 2})
    assert [world.wait(name) for name in ("holder", "first", "second")] == ["starting", "waiting", "waiting"]
    world.advance(60)
    world.claims.pop("holder")
    world.step()
    claim = world.claims["first"]
    assert (claim.is_slow, claim.granted.grant.startup_seconds, claim.deadline) == (True, 900, 2800)


def without_gpus():
    node = t4()
    node["status"]["allocatable"][GPU] = "0"
    return node


def unknown_to_the_kubelet():
    node = t4()
    del node["status"]["allocatable"][GPU], node["status"]["capacity"][GPU]
    return node


def unlabelled():
    node = t4()
    node["metadata"]["labels"] = {"kubernetes.io/hostname": "t4"}
    return node


def cordoned():
    return t4() | {"spec": {"unschedulable": True}}


@pytest.mark.parametrize("ailing", [without_gpus, unknown_to_the_kubelet, unlabelled, cordoned])
def test_waiters_keep_their_places_while_their_node_is_away_for_a_moment(ailing):
    world = full_t4()
    world.wait("first", model="t4")
    world.wait("second", model="t4")
    world.set_nodes(ailing())
    world.stop("job")
    world.advance(60)
    assert world.line == {"first": 1, "second": 2}
    standing = world.claims["first"].standing
    why = "No node offers such GPUs at the moment."
    why = "The only node with such GPUs is cordoned for maintenance." if ailing is cordoned else why
    assert (standing.why, standing.want.what) == (why, "1 T4 GPU")
    world.set_nodes(t4())
    assert (world.state("first"), world.line) == ("t4", {"second": 1})


@pytest.mark.parametrize("has_restarted", [False, True])
@pytest.mark.parametrize(
    ("other", "config"), [(t4("labs", taints=RESERVED), LAB), (a100(), {"limits": [{"models": ["T4"]}]})]
)
def test_gpus_that_are_for_others_do_not_end_a_wait_while_the_plugin_restarts(other, config, has_restarted):
    world = Simulation(t4(), other, config=config)
    world.hold("t4", gpus=1)
    world.wait("ada")
    world.set_nodes(without_gpus(), other)
    if has_restarted:
        world.restart_hub()
    assert world.line == {"ada": 1}


def test_a_wait_outlasts_a_node_that_does_not_look_like_a_gpu_node_for_a_moment():
    world = full_t4()
    world.wait("ada", model="t4")
    world.set_nodes(objects.node("t4"))  # as a DRA node does while its ResourceSlices are away
    assert world.line == {"ada": 1}


def test_a_wait_for_a_model_that_has_left_the_cluster_ends():
    world = full_t4()
    world.wait("ada", model="t4")
    world.set_nodes(a100())
    assert world.state("ada") == "impossible"


def test_a_waiter_who_leaves_a_group_stops_blocking_its_gpus():
    world = Simulation(a100(taints=RESERVED), config=LAB, groups={"ada": ["lab"], "bob": ["lab"]})
    world.hold("a100", gpus=1)
    world.wait("ada", 4)
    assert world.ask("bob") == "taken"
    world.groups["ada"] = []
    assert (world.ask("bob"), world.state("ada")) == ("a100", "impossible")
    assert "is reserved for lab" in world.ended["ada"].refusal.message


def test_a_waiter_who_joins_a_group_gets_its_free_gpu():
    world = Simulation(t4(), t4("labs", taints=RESERVED), config=LAB)
    world.hold("t4", gpus=1)
    world.wait("ada")
    world.groups["ada"] = ["lab"]
    world.advance(1)
    assert world.state("ada") == "labs"


@pytest.mark.parametrize(
    ("limit", "states"),
    [
        ({"max_gpus": 1}, ["waiting", "limit", "waiting"]),
        ({"group_max_gpus": 1}, ["waiting", "limit", "limit"]),
        ({"group_max_gpus": 2}, ["waiting", "waiting", "limit"]),
        ({"models": ["A100"]}, ["limit"] * 3),
    ],
)
def test_a_new_limit_ends_the_latest_waits(limit, states):
    world, names = full_t4(config={"limits": [{"groups": ["class"], **limit}]}), ["ada", "ada/second", "bob"]
    for name in names:
        world.wait(name)
    world.groups |= {"ada": ["class"], "bob": ["class"]}
    world.advance(1)
    assert list(map(world.state, names)) == states


def test_a_waiting_claim_counts_toward_its_users_limit():
    world = Simulation(t4(), a100(), config={"limits": [{"max_gpus": 1}]})
    world.hold("t4", gpus=1)
    world.wait("ada", model="t4")
    assert world.ask("ada/second", model="a100") == "limit"


def test_in_an_outage_the_last_known_state_decides_and_nobody_gets_a_turn():
    world = Simulation(a100(cards=1, slices={"7g.40gb": 1}))
    world.coverage, world.lands_at_once = "none", False
    assert [world.ask(name) for name in ("ada", "bob")] == ["starting", "taken"]
    assert "cannot read the cluster at the moment" in world.ended["bob"].refusal.message
    assert world.wait("cy") == "waiting"
    world.claims.pop("ada")
    world.advance(1)
    assert (world.state("cy"), world.ask("dee")) == ("waiting", "taken")
    world.coverage = "all"
    world.advance(1)
    assert world.state("cy") == "starting"


@pytest.mark.parametrize(("config", "coverage"), [({}, "none"), ({"pools": [POOL]}, "some")])
def test_a_restarted_hub_that_has_not_read_the_nodes_keeps_the_line(config, coverage):
    world = full_t4(config=config)
    world.wait("ada", model="t4")
    world.nodes, world.coverage = None, coverage
    world.restart_hub()
    assert world.line == {"ada": 1}


def restarted_with_two_waiters():
    world = full_t4()
    world.wait("first")
    world.wait("second")
    world.restart_hub()
    return world


def test_after_a_restart_a_turn_is_held_until_its_user_starts_again():
    world = restarted_with_two_waiters()
    assert world.resume("second") == "waiting"
    world.stop("job")
    world.advance(299)
    assert (world.state("first"), world.ask("newcomer"), world.free) == ("held", "taken", 0)
    world.restart_hub()
    assert (world.resume("second"), world.resume("first")) == ("waiting", "t4")


def test_a_hold_that_lapses_passes_to_the_next():
    world = restarted_with_two_waiters()
    world.resume("second")
    world.stop("job")
    world.advance(300)
    assert (world.state("first"), world.state("second")) == ("timed_out", "t4")
    assert "Your turn for 1 T4 GPU came" in world.ended["first"].refusal.message


def test_a_hold_that_another_workload_takes_goes_back_to_the_head_of_the_line():
    world = restarted_with_two_waiters()
    world.stop("job")
    world.hold("t4", gpus=1)
    assert (world.state("first"), world.line) == ("waiting", {"first": 1, "second": 2})


def test_a_hold_is_not_lost_to_an_earlier_waiter():
    world = Simulation(t4(), t4("labs", taints=RESERVED), config=LAB, groups={"member": ["lab"]})
    world.hold("t4", gpus=1)
    world.hold("labs", "other", gpus=1)
    world.wait("earlier")
    world.wait("member")
    world.restart_hub()
    world.resume("earlier")
    world.stop("other")
    world.groups["earlier"] = ["lab"]
    world.advance(1)
    assert (world.state("earlier"), world.resume("member")) == ("waiting", "labs")


@pytest.mark.parametrize(("seconds", "state"), [(0.5, "waiting"), (0.7, "starting")])
def test_a_waiter_lets_an_unequal_claim_land_first_but_not_for_long(seconds, state):
    world = Simulation(a100())
    world.hold("a100", gpus=4)
    for name, count in (("two", 2), ("one", 1)):
        world.wait(name, count)
    world.lands_at_once = False
    world.stop("job")
    world.advance(seconds)
    assert (world.state("two"), world.state("one")) == ("starting", state)


@pytest.mark.parametrize(
    ("state", "count", "seconds", "is_settled"),
    [
        ("starting", 1, 0, True),
        ("starting", 2, 0, False),
        ("pending", 2, 2.9, False),
        ("pending", 2, 3, True),
        ("running", 2, 0, True),
        ("stopping", 1, 0, False),
    ],
)
def test_what_a_new_request_waits_a_moment_for(state, count, seconds, is_settled):
    other = Claim("other", "bob", "", count, state, ask=chosen(count=count), moved_at=100)
    assert joining.is_settled([other], chosen(count=1), 100 + seconds) == is_settled


def test_a_stopped_server_takes_room_until_its_pod_has_gone_but_does_not_count_against_limits():
    world = Simulation(t4(), a100(), config={"limits": [{"max_gpus": 1}]})
    world.ask("ada", model="t4")
    world.claims["ada"] = replace(world.claims["ada"].ended(), pod=None)
    assert (world.ask("bob", model="t4"), world.ask("ada/other", model="a100")) == ("taken", "a100")
    assert world.state("ada") == "stopping"
    world.stop("ada")
    assert world.state("ada") == "ended"


def test_those_who_wait_for_a_quota_keep_their_order_and_their_deadline():
    world = Simulation(a100())
    world.lands_at_once = False
    for name in ("first", "second"):
        world.wait(name)
        world.advance(100)
    for name in ("second", "first"):
        assert not joining.why_not_join(world.claims[name], Refusal("quota", ""), world.claims, world.config)
        world.claims[name] = joining.waiting_for_quota(world.claims[name], "hub/gpu", "The quota is used up.")
    world.step()
    assert (world.line, world.free) == ({"first": 1, "second": 2}, 2)
    world.advance(1600)
    assert (world.state("first"), world.line) == ("timed_out", {"second": 1})


@pytest.mark.parametrize(
    ("groups", "state"),
    [(["lab"], "starting"), ([], "limit"), (["lab", "few"], "limit"), (["lab", "t4"], "limit")],
)
def test_one_who_waits_for_a_quota_is_judged_by_their_present_groups(groups, state):
    limits = [{"groups": ["few"], "max_gpus": 2}, {"groups": ["t4"], "models": ["T4"]}]
    world = Simulation(a100(taints=RESERVED), config={**LAB, "limits": limits}, groups={"ada": ["lab"]})
    world.lands_at_once = False
    world.wait("ada", 4)
    world.claims["ada"] = joining.waiting_for_quota(world.claims["ada"], "hub/gpu", "The quota is used up.")
    world.groups["ada"] = groups
    world.advance(1)
    assert world.state("ada") == state


@pytest.mark.parametrize(
    ("new", "is_same"),
    [
        ({"model": "a100"}, True),
        ({"model": "NVIDIA-A100-SXM4-40GB", "mode": "exclusive", "wait": True}, True),
        ({"model": "a100", "count": 2}, False),
        ({"model": "t4"}, False),
        ({}, False),
    ],
)
def test_which_new_start_takes_a_kept_place(new, is_same):
    def claim(count=1, **options):
        return Claim("id", "ada", "", count, ask=chosen(count=count, **options))

    world = Simulation(a100(), t4())
    old = claim(model="a100", wait=True)
    assert joining.takes_place_of(old, claim(**new), world.snapshot, world.config) == is_same
