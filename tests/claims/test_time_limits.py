"""Durations, promised starts, backfill and extensions, with a made-up clock."""

import pytest

from tests.support.nodes import a100, t4
from tests.support.simulation import Simulation

MINUTE, HOUR = 60, 3600
TURNOVER = 120
LIMITED = {"max_wait": "24h", "limits": [{"max_duration": "8h", "default_duration": "2h"}]}


def world_of(*nodes, config=LIMITED):
    world = Simulation(*nodes, config=config)
    world.now = 0.0
    return world


def promised(world):
    return {name: world.claims[name].starts_by for name in world.line}


@pytest.mark.parametrize(
    ("limits", "asked", "seconds"),
    [
        ({}, None, None),
        ({}, "90m", 90 * MINUTE),
        ({"max_duration": "8h"}, None, 8 * HOUR),
        ({"max_duration": "8h"}, "8h", 8 * HOUR),
        ({"default_duration": "2h"}, "3d", 72 * HOUR),
        ({"max_duration": "8h", "default_duration": "2h"}, None, 2 * HOUR),
    ],
)
def test_a_server_gets_what_it_asks_for_or_else_the_default_or_else_the_most(limits, asked, seconds):
    world = world_of(t4(), config={"limits": [limits]})
    world.ask("ada", duration=asked)
    assert world.end("ada") == (seconds and (seconds, "time_limit"))


def test_more_than_the_maximum_is_refused_and_the_rules_group_is_named():
    world = Simulation(
        t4(), config={"limits": [{"groups": "cs", "max_duration": "90m"}]}, groups={"ada": ["cs"]}
    )
    assert world.ask("ada", duration="91m") == "limit"
    assert world.ended["ada"].refusal.cause == (
        "You asked for 1 hour 31 minutes, but your limit is 1 hour 30 minutes at a time. "
        "That limit is set for your group cs."
    )


def test_the_time_counts_from_when_the_server_is_ready():
    world = world_of(t4())
    world.lands_at_once = False
    world.ask("ada")
    world.advance(10 * MINUTE)
    world.land("ada")
    assert world.end("ada").at == 10 * MINUTE + 2 * HOUR


def test_each_waiter_is_promised_the_end_of_those_ahead():
    world = world_of(a100(cards=2))
    world.ask("ada", duration="1h")
    world.ask("bob", duration="3h")
    for name in ("cy", "di", "ed"):
        world.wait(name, duration="1h")
    assert promised(world) == {"cy": HOUR, "di": 2 * HOUR + TURNOVER, "ed": 3 * HOUR}


def test_there_is_no_time_behind_a_holder_or_a_waiter_that_has_none():
    world = world_of(a100(cards=2), config={"max_wait": "24h"})
    world.ask("ada")
    world.ask("bob", duration="1h")
    world.wait("large", 2, duration="1h")
    world.wait("small", duration="1h")
    assert promised(world) == {"large": None, "small": None}
    world.stop("large")
    assert promised(world) == {"small": HOUR}


def test_another_workload_has_no_end_and_counts_that_are_not_whole_give_no_time():
    world = world_of(a100(cards=2))
    world.hold("a100", gpus=1)
    world.ask("ada")
    world.wait("large", 2)
    assert promised(world) == {"large": None}
    world.coverage = "some"
    world.stop("job")
    assert promised(world) == {"large": None}


def test_a_gpu_that_is_given_back_early_goes_to_the_first_in_line_and_the_others_move_up():
    world = world_of(t4("one"), t4("two"))
    world.ask("ada", duration="1h")
    world.ask("bob", duration="2h")
    world.wait("first", duration="4h")
    world.wait("second", duration="4h")
    assert promised(world) == {"first": HOUR, "second": 2 * HOUR}
    world.stop("bob")
    assert (world.state("first"), promised(world)) == ("two", {"second": HOUR})


def test_a_request_goes_first_only_if_it_ends_in_time():
    world = world_of(a100(cards=2))
    world.ask("ada", duration="2h")
    world.wait("large", 2)
    assert world.ask("long", duration="2h") == "taken"
    assert world.ended["long"].refusal.message == (
        "These GPUs are free now for up to 1 hour 58 minutes, and then someone in line needs them. "
        "Ask for a shorter time."
    )
    assert world.ask("short", duration="1h 58m") == "a100"
    world.run_for(2 * HOUR)
    assert world.started_at["large"] == 2 * HOUR


def test_a_server_that_went_first_and_is_slow_to_start_loses_time_and_the_waiter_does_not():
    world = world_of(a100(cards=2))
    world.ask("ada", duration="2h")
    world.wait("large", 2)
    world.lands_at_once = False
    world.ask("short", duration="110m")
    world.advance(30 * MINUTE)
    world.land("short")
    assert (world.end("short"), promised(world)) == ((2 * HOUR, "waiter"), {"large": 2 * HOUR})


def test_a_short_request_does_not_take_the_memory_that_a_waiter_has_been_promised():
    world = world_of(a100(cards=4))
    world.ask("ada", needs={"memory": "100Gi"}, duration="1h")
    world.wait("bob", needs={"memory": "200Gi"})
    assert world.ask("long", needs={"memory": "100Gi"}, duration="2h") == "taken"
    assert world.ask("small", needs={"memory": "50Gi"}, duration="2h") == "a100"


def test_a_server_that_is_slow_to_stop_delays_the_line_by_no_more_than_that():
    world = world_of(t4())
    world.ask("ada", duration="1h")
    for name in ("bob", "cy"):
        world.wait(name, duration="1h")
    world.advance(HOUR + 30)
    assert promised(world) == {"bob": HOUR + 31, "cy": 2 * HOUR + TURNOVER + 31}


def test_promises_outlast_a_restart_of_the_hub():
    world = world_of(a100(cards=2))
    world.ask("ada", duration="4h")
    world.ask("bob", duration="1h")
    world.wait("large", 2, duration="1h")
    world.wait("short", duration="2h")
    before = promised(world)
    world.restart_hub()
    assert promised(world) == before == {"large": 4 * HOUR, "short": HOUR}


def test_a_held_gpu_counts_as_taken_for_the_hold_and_the_duration():
    world = world_of(t4())
    world.ask("ada", duration="1h")
    world.change("bob", duration="1h")
    world.wait("cy")
    last = 2 * HOUR + TURNOVER + 5 * MINUTE
    assert promised(world) == {"bob+": HOUR, "cy": last}
    world.run_for(HOUR + MINUTE)
    assert (world.state("bob+"), world.claims["cy"].starts_by) == ("held", last)


def test_a_change_to_the_same_gpu_is_no_way_around_the_line():
    world = world_of(t4())
    world.ask("ada", duration="1h")
    world.wait("bob")
    assert world.change("ada", wait=False, duration="8h") == "taken"
    assert world.change("ada", wait=False, duration="30m") == "held"
    assert promised(world)["bob"] == HOUR


def test_an_extension_is_free_on_a_quiet_cluster():
    world = world_of(t4())
    world.ask("ada")
    world.advance(HOUR)
    assert world.extend("ada", 8 * HOUR) is None
    assert world.end("ada").at == 9 * HOUR


def test_only_the_server_whose_gpu_a_waiter_needs_is_refused_an_extension():
    world = world_of(a100(cards=2), t4())
    world.ask("ada", model="a100", duration="1h")
    world.ask("bob", model="a100", duration="2h")
    world.ask("cy", model="t4", duration="1h")
    world.wait("di", model="a100")
    assert world.extend("ada", 3 * HOUR).message == (
        "Someone in line is waiting for your GPUs. No extension is possible at the moment."
    )
    assert [world.extend(name, 8 * HOUR) for name in ("bob", "cy")] == [None, None]
    assert promised(world) == {"di": HOUR}


def test_a_refused_extension_says_what_would_work():
    world = world_of(a100(cards=2))
    world.ask("ada", duration="1h")
    world.ask("bob", duration="3h")
    world.wait("large", 2)
    assert world.extend("ada", 4 * HOUR).instead == "You can have up to 3 hours from now."
    assert world.extend("ada", 3 * HOUR) is None


def test_no_extension_is_given_while_a_waiter_that_has_no_time_could_use_the_gpu():
    world = world_of(a100(cards=2))
    world.hold("a100", gpus=1)
    world.ask("ada")
    world.wait("large", 2)
    assert world.extend("ada", 8 * HOUR).reason == "taken"
