"""What the selector is told of a request is what `step` then does with it."""

import random
from collections import Counter

import pytest

from gpu_spawner.claims.listings import booked_by_others
from gpu_spawner.claims.rules import step
from tests.support.nodes import a100, t4
from tests.support.outlooks import allowance_of, listings_of, new_claim, outlook_of, prospect_of
from tests.support.simulation import Simulation

HOUR, GIB = 3600, 2**30
LENDING = {"name": "lab", "groups": ["lab"], "node_selector": {"owner": "lab"}, "lend": True}


def owned(node):
    node["metadata"]["labels"]["owner"] = "lab"
    return node


def decided(world, claim):
    inputs = world.snapshot, world.allowance, world.config, world.now, world.calendar
    _, transitions = step(world.claims | {claim.id: claim}, *inputs)
    return next(after for _, after in transitions if after.id == claim.id)


def counts(listing):
    return listing.offer.free, listing.offer.total, listing.offer.max_free, listing.most_by_waiting


def random_world(rng, lends):
    groups = {"s0": ["class"], "s1": ["class"], "s2": ["class"], "both": ["class", "lab"], "own": ["lab"]}
    limits = [
        rng.choice(
            [{"max_duration": "8h", "default_duration": "2h"}, {"max_duration": "4h"}, {"max_gpus": 9}]
        ),
        {"groups": ["class"], **rng.choice([{"max_gpus": 0}, {"max_gpus": 2}, {"models": ["t4"]}])},
    ]
    config = {"max_wait": "12h", "limits": limits, "reservations": [LENDING] * lends}
    config["accounts"] = rng.choice([{}, {"class": {}, "lab": {}}])
    world = Simulation(a100("a", 4), owned(a100("b", 2)), t4("t", 2), config=config, groups=groups)
    if rng.random() < 0.7:
        start = rng.choice([600, HOUR, 3 * HOUR])
        times = (start, start + 2 * HOUR), (start + 24 * HOUR, start + 26 * HOUR)
        world.book("class", rng.choice([1, 2]), *times, model=rng.choice(["a100", "t4"]))
    return world


def random_request(rng):
    return {
        "count": rng.choice([1, 1, 1, 2, 4]),
        "model": rng.choice(["a100", "a100", "t4"]),
        "duration": rng.choice([None, None, "20m", "1h", "3h", "6h"]),
        "borrow": rng.random() < 0.5,
    }


def check(world, rng, outlook, seen):
    user, request = rng.choice([*world.groups, "x", "y", "z"]), random_request(rng)
    if user in world.groups and any(each.user == user and each.is_in_line for each in world.claims.values()):
        return  # Under a booking, `step` does not count a member's other waits against their limit.
    needs = (("memory", rng.choice([0, 0, 100]) * GIB),)
    claim = new_claim(world, user, wait=rng.choice([False, True, "background"]), needs=needs, **request)
    prospect, after = outlook.of(claim, allowance_of(world, user)), decided(world, claim)
    case = (
        user,
        request,
        claim.ask.request.wait,
        prospect._replace(allowance=None),
        after.state,
        after.refusal,
    )
    seen[prospect.start] += 1
    assert (prospect.start == "now") == (after.state in ("starting", "held")), case
    if prospect.start == "never":
        assert after.state == "ended", case
    elif prospect.start == "soon" or (prospect.start == "in_line" and claim.will_wait):
        assert after.state == "waiting", case
    elif prospect.start == "in_line":
        assert after.refusal.is_worth_waiting_for, case
    if after.state != "ended":
        assert prospect.allowance.account == after.account, case
    if after.state == "starting":
        lease, end = after.lease, after.lease.latest_end
        is_cut_short = end and end.at < world.now + (lease.seconds or float("inf"))
        assert (prospect.seconds, prospect.end) == (lease.seconds, end if is_cut_short else None), case
        assert prospect.is_borrowed == bool(lease.borrowed_at), case
        seen.update(cut_short=bool(is_cut_short), borrowed=prospect.is_borrowed)
    if prospect.is_recall:
        assert after.starts_by <= world.now + world.config.warn_before, case
        seen["recall"] += 1
    elif prospect.start == "in_line":
        assert prospect.starts_by == after.starts_by, case
        seen.update(time=bool(after.starts_by))
    if prospect.free_for:
        shorter = {**request, "duration": f"{prospect.free_for}s", "account": prospect.allowance.account}
        backfill = new_claim(world, user, wait=claim.ask.request.wait, needs=needs, **shorter)
        assert decided(world, backfill).state in ("starting", "held"), case
        seen["free_for"] += 1


@pytest.mark.parametrize("lends", [False, True])
def test_it_agrees_with_step_in_random_states(lends):
    seen = Counter()
    for seed in range(12):
        world = random_world(rng := random.Random(seed), lends)
        for number in range(25):
            name = f"{rng.choice([*world.groups, *'abcdefgh'])}/{number}"
            world.ask(name, wait=rng.random() < 0.6, **random_request(rng))
            if world.claims and rng.random() < 0.15:
                world.stop(rng.choice(list(world.claims)))
            world.run_for(rng.choice([1, 7, 310, 1900]))
            world.advance(1)
            outlook = outlook_of(world)
            for _ in range(4):
                check(world, rng, outlook, seen)
    expected = {"now", "in_line", "never", "cut_short", "time", "free_for"}
    assert set(+seen) >= expected | ({"soon", "recall", "borrowed"} if lends else set())


def test_no_time_is_told_behind_an_unknown_one_or_without_all_counts():
    world = Simulation(a100("a", 2), config={"max_wait": "9h"})
    world.ask("short", duration="1h")
    world.ask("endless")
    assert prospect_of(world, "me", wait=True).starts_by == world.end("short").at
    world.coverage = "some"
    assert prospect_of(world, "me", wait=True).starts_by is None
    world.coverage = "all"
    world.wait("pair", 2)
    assert prospect_of(world, "me", wait=True).starts_by is None


def test_a_member_with_no_gpus_is_offered_the_booked_ones_and_others_are_told():
    config = {"limits": [{"groups": ["class"], "max_gpus": 0}]}
    world = Simulation(a100("a", 4), t4("t", 2), config=config, groups={"s0": ["class"], "s1": ["class"]})
    world.book("class", 3, (HOUR, 2 * HOUR), model="a100")
    assert {model: counts(each) for model, each in listings_of(world, "s0").items()} == {"A100": (0, 3, 0, 1)}
    assert prospect_of(world, "s0", wait="background", model="a100").starts_by == world.now + HOUR
    assert prospect_of(world, "x", count=2, model="a100").free_for == HOUR - 120

    world.run_for(HOUR)
    world.ask("s1", model="a100")
    assert counts(listings_of(world, "s0")["A100"]) == (2, 3, 1, 1)
    assert counts(listings_of(world, "s1")["A100"]) == (2, 3, 0, 0)
    theirs = listings_of(world, "x")["A100"]
    assert counts(theirs) == (1, 4, 1, 4)
    (booked,) = booked_by_others(outlook_of(world), theirs.offer.gpu, world.allowance("x"))
    assert booked.end == world.now + HOUR


def test_lent_gpus_are_listed_apart_from_the_users_own():
    world = Simulation(
        a100("a", 1), owned(a100("b", 2)), owned(t4("t", 2)), config={"reservations": [LENDING]}
    )
    found = listings_of(world, "x")
    assert (counts(found["A100"]), counts(found["A100"].with_loans)) == ((1, 1, 1, 1), (3, 3, 2, 2))
    assert (counts(found["T4"]), counts(found["T4"].with_loans)) == ((0, 0, 0, 0), (2, 2, 2, 2))


def test_offers_follow_the_account_and_are_the_union_without_one():
    limits = [{"groups": ["class"], "max_gpus": 1}, {"groups": ["lab"], "max_gpus": 3, "models": ["a100"]}]
    config = {"limits": limits, "accounts": {"class": {}, "lab": {}}}
    world = Simulation(a100("a", 4), t4("t", 2), config=config, groups={"me": ["class", "lab"]})

    def most(account):
        return {model: each.offer.max_free for model, each in listings_of(world, "me", account).items()}

    assert [most("class"), most("lab"), most(None)] == [
        {"A100": 1, "T4": 1},
        {"A100": 3},
        {"A100": 3, "T4": 1},
    ]


def test_room_kept_for_a_waiter_without_a_time_takes_nothing_from_bookings_or_earlier_waiters():
    world = Simulation(a100("a", 4), config={"max_wait": "9h"}, groups={"s0": ["class"]})
    world.ask("endless")
    world.book("class", 1, (0, 9 * HOUR), model="a100")
    world.ask("short", duration="1h")
    world.wait("earlier", 2, duration="1h")
    world.wait("blocked", 4)
    assert world.claims["blocked"].standing.keeps
    plan = outlook_of(world).plan
    assert not plan.shortfall
    assert plan.table.slots["earlier"].start == world.claims["earlier"].starts_by == world.end("short").at

    outlook = outlook_of(world)
    for user, start in (("x", "in_line"), ("s0", "now"), ("y", "in_line")):
        assert outlook.of(new_claim(world, user, duration="5m"), allowance_of(world, user)).start == start
    assert counts(listings_of(world, "s0")["A100"])[0] == 1
    assert counts(listings_of(world, "x")["A100"])[0] == 0
    assert [world.ask(user, duration="5m") for user in ("x", "s0")] == ["taken", "a"]
