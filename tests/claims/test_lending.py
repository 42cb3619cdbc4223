"""Owners come first, and others borrow, with a made-up clock."""

import pytest

from tests.support.nodes import a100
from tests.support.simulation import Simulation

WARNING = 600
OWNER = {"example.org/owner": "vision"}
GROUPS = {"olga": ["vision"], "otto": ["vision"]}


def world_of(*public, cards=4, lend=True, by_taint=False, **config):
    reservation = {"name": "vision", "groups": ["vision"], "lend": lend}
    marks = {"taints": ["reserved=vision:NoSchedule"]} if by_taint else {"labels": OWNER}
    reservation |= {} if by_taint else {"node_selector": OWNER}
    config = {"reservations": [reservation], **config}
    return Simulation(a100("theirs", cards, **marks), *public, config=config, groups=GROUPS)


def borrow(world, **counts):
    for name, count in counts.items():
        assert world.ask(name, count, borrow=True) == "theirs"
        world.advance(10)


def warned(world):
    return {claim.id: claim.recalled_at - world.now for claim in world.claims.values() if claim.recalled_at}


@pytest.mark.parametrize("by_taint", [False, True])
def test_others_borrow_only_if_they_agree_and_nothing_else_is_free(by_taint):
    world = world_of(a100("public", 1), by_taint=by_taint)
    assert [world.ask("ada", borrow=True), world.ask("bob"), world.ask("cy", borrow=True)] == [
        "public", "taken", "theirs",
    ]  # fmt: skip
    assert "You can borrow" in world.ended["bob"].refusal.instead
    theirs = world.nodes.by_name["theirs"]
    assert [world.claims[name].demand.may_run_on(theirs) for name in ("ada", "cy")] == [False, True]
    assert [bool(world.claims[name].lease.borrowed_at) for name in ("ada", "cy")] == [False, True]


def test_a_reservation_lends_nothing_unless_it_says_so():
    world = world_of(lend=False)
    assert world.ask("ada", borrow=True) == "impossible"
    assert "is reserved for vision" in world.ended["ada"].refusal.cause


def test_the_newest_borrower_is_warned_and_the_owner_is_told_when_without_having_asked_to_wait():
    world = world_of(cards=3, max_waiting=0)
    borrow(world, ada=1, bob=1, cy=1)
    assert (world.ask("olga"), warned(world)) == ("waiting", {"cy": WARNING})
    start = world.now + WARNING
    assert world.claims["olga"].starts_by == start
    world.run_for(WARNING)
    assert (world.stopped_for, world.started_at["olga"], warned(world)) == ({"cy": "owner"}, start, {})


def test_no_more_are_stopped_than_are_needed():
    world = world_of()
    borrow(world, ada=1, bob=2, cy=1)
    world.ask("olga", 2)
    assert warned(world) == {"bob": WARNING}
    world.ask("otto")
    assert warned(world) == {"bob": WARNING, "cy": WARNING}


@pytest.mark.parametrize("leaving", ["olga", "ada"])
def test_nobody_is_stopped_if_the_owner_leaves_or_gets_another_gpu(leaving):
    world = world_of(cards=2)
    borrow(world, ada=1, bob=1)
    world.ask("olga")
    world.advance(WARNING - 1)
    world.stop(leaving)
    world.run_for(WARNING)
    assert (world.stopped_for, warned(world)) == ({}, {})


def test_a_warning_that_has_begun_serves_the_next_owner():
    world = world_of(cards=2)
    borrow(world, ada=1, bob=1)
    world.ask("olga")
    world.advance(100)
    world.ask("otto")
    assert warned(world) == {"bob": WARNING - 100, "ada": WARNING}
    world.stop("olga")
    assert warned(world) == {"bob": WARNING - 100}


def test_nobody_is_stopped_in_vain_and_owners_never_stop_each_other():
    world = world_of(cards=2)
    world.ask("otto")
    borrow(world, ada=1)
    assert (world.ask("olga", 2), warned(world)) == ("taken", {})


def test_nobody_is_stopped_if_a_server_ends_sooner_anyway():
    world = world_of(cards=2)
    world.ask("otto", duration="5m")
    borrow(world, ada=1)
    assert (world.ask("olga"), warned(world)) == ("waiting", {})
    world.run_for(300)
    assert world.state("olga") == "theirs"


def test_an_owner_goes_before_a_borrower_who_has_waited_longer():
    world = world_of(cards=1)
    world.ask("otto")
    world.wait("ada", borrow=True)
    world.wait("olga")
    world.stop("otto")
    assert [world.state("olga"), world.state("ada")] == ["theirs", "waiting"]
    world.stop("olga")
    assert world.state("ada") == "theirs"


def test_a_gpu_that_is_held_for_a_borrower_is_the_owners_at_once():
    world = world_of(cards=1)
    assert world.change("ada", borrow=True) == "held"
    assert [world.ask("olga"), world.state("ada+")] == ["theirs", "waiting"]


def test_an_owners_wait_outlasts_a_warning_that_is_longer_than_max_wait():
    world = world_of(cards=1, warn_before="1h")
    borrow(world, ada=1)
    world.ask("olga")
    world.advance(3599)
    world.run_for(1)
    assert world.state("olga") == "theirs"


def test_a_loan_can_be_taken_back_after_lending_is_turned_off():
    world = world_of(cards=1)
    borrow(world, ada=1)
    world.config = world_of(lend=False).config
    assert (world.ask("olga"), warned(world)) == ("waiting", {"ada": WARNING})
