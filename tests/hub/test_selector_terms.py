"""What the selector says of time, bookings, loans and money, with a made-up clock."""

import re
from dataclasses import replace

import pytest

from gpu_spawner.admission.request import Terms
from gpu_spawner.hub.selector_terms import answer_for, has_terms, terms_part
from gpu_spawner.usage.rules import week_start
from tests.support.nodes import a100, t4
from tests.support.outlooks import allowance_of, listings_of, new_claim, outlook_of, prospect_of
from tests.support.simulation import Simulation, chosen

HOUR, DAY = 3600, 86400
MONDAY = week_start(40 * DAY)
LIMITED = {"max_wait": "9h", "limits": [{"max_duration": "8h", "default_duration": "2h"}]}


def at_midnight(*nodes, **options):
    world = Simulation(*nodes, **options)
    world.now = MONDAY
    return world


def plain(html):
    return re.sub(r" UTC( on \d+ \w+)?", "", html.striptags())


def said(world, user="me", count=1, model="A100", wait=True, used=None, **terms):
    outlook, allowance = outlook_of(world), allowance_of(world, user)
    claim = new_claim(world, user, count, wait, model=model, **terms)
    prospect = outlook.of(claim, replace(allowance, accounts=(), **used) if used else allowance)
    return plain(answer_for(claim.ask.request, prospect, listings_of(world, user)[model], outlook).text)


def part(world, user="me", picked=None):
    def prospect(request):
        return prospect_of(world, user, wait=True, model=request.model)

    listings, choice = (
        list(listings_of(world, user).values()),
        picked and prospect(chosen(model=picked).request),
    )
    return terms_part(listings, outlook_of(world), allowance_of(world, user), Terms(), prospect, choice)


def notes(world, user="me"):
    return [plain(row.note) for row in part(world, user).rows]


def durations(world, **options):
    return [value for value, _ in part(world, **options).durations]


def test_with_no_setting_there_is_nothing_to_say():
    world = at_midnight(a100(cards=1))
    world.ask("holder")
    world.wait("waiter")
    assert not has_terms(outlook_of(world), allowance_of(world, "me"))


def test_how_long_is_asked_only_under_a_limit_or_before_a_booking_of_the_picked_gpus():
    limited = at_midnight(a100(), config={"limits": [{"max_duration": "90m"}]})
    assert durations(limited) == ["", "15m", "30m", "1h", "90m"]
    world = at_midnight(a100(), t4())
    world.ask("holder", model="a100", duration="1h")
    assert durations(world) == []
    world.book("class", 1, (3 * HOUR, 4 * HOUR), model="t4")
    assert durations(world, picked="A100") == []
    assert "2h" in durations(world, picked="T4")
    assert (
        said(world, model="T4")
        == "Your server will be stopped at 03:00, when its GPUs are booked for a group."
    )


def test_a_turn_is_named_only_if_the_holders_have_an_end():
    world = at_midnight(a100(cards=1), t4(), config={"max_wait": "1h"})
    world.ask("endless", model="t4")
    world.ask("limited", model="a100", duration="90m")
    assert notes(world) == ["Your turn by about 01:30.", ""]
    assert said(world, model="T4") == ""
    assert said(world) == "Your turn would come by about 01:30, after the wait on the next page would end."
    assert said(world, wait="background") == "Your turn would come by about 01:30."


def test_a_gap_before_a_waiter_is_offered_with_a_duration_that_fits_it():
    world = at_midnight(a100(cards=2), config=LIMITED)
    world.ask("holder", duration="110m")
    world.wait("pair", 2, duration="1h")
    assert notes(world) == ["Free now for up to 1 hour 48 minutes, or for longer by about 02:52."]
    assert "105m" in durations(world, picked="A100")
    assert said(world, duration="105m") == "Your server will be stopped 1 hour 45 minutes after it is ready."
    assert world.ask("me", duration="105m") == "a100"


def test_a_distant_booking_is_counted_in_days_and_hours():
    world = at_midnight(a100(cards=1))
    world.book("class", 1, (6 * DAY + 4 * HOUR, 7 * DAY), model="a100")
    assert notes(world) == ["Free now for up to 6 days 3 hours."]


def test_a_member_is_told_the_bookings_end_if_it_comes_before_the_time_they_ask_for():
    config = {"max_wait": "9h", "limits": [{"groups": ["class"], "max_gpus": 0}]}
    world = at_midnight(a100(), config=config, groups={"me": ["class"]})
    world.book("class", 3, (HOUR, 3 * HOUR), model="a100")
    turn = "Your turn would come by about 01:00."
    assert notes(world) == ["Booked for your group from 01:00."]
    assert said(world, duration="1h") == f"{turn} Your server will be stopped 1 hour after it gets the GPU."
    cut_short = "With the GPU, your server will be stopped at 03:00, when your group's booking ends."
    assert said(world, duration="4h") == f"{turn} {cut_short}"
    world.run_for(HOUR)
    assert notes(world) == ["Booked for your group until 03:00."]
    assert notes(world, "other") == ["3 booked for a group until 03:00."]


@pytest.mark.parametrize(
    ("used", "day", "stop"),
    [
        ({"hours_used": 0}, 0, "2 hours after it is ready"),
        ({"hours_used": 9}, 0, "after at most 30 minutes, when your GPU-hours for this week run out"),
        ({"hours_used": 9}, 7 - 0.01, "2 hours after it is ready"),  # The new week begins first.
        ({"spent": 97}, 0, "after at most 1 hour, when your account's budget for this month runs out"),
    ],
)
def test_the_end_size_and_cost_are_for_all_of_the_picked_gpus(used, day, stop):
    config = {
        "limits": [{"default_duration": "2h", "gpu_hours_per_week": 10}],
        "accounts": {"lab": {"budget_per_month": 100}},
        "models": {"A100": {"price_per_hour": 1.5, "per_gpu": {"cpu": 4, "memory": "30G"}}},
    }
    world = at_midnight(a100(), config=config, groups={"me": ["lab"]})
    world.now += day * DAY
    assert said(world, count=2, used=used) == (
        f"Your server will be stopped {stop}. It gets at least 8 CPUs and 60 GB of RAM. "
        "It costs the account lab 3.00 an hour."
    )


def test_a_share_costs_its_part_of_the_card():
    world = at_midnight(t4(replicas=8), config={"models": {"T4": {"price_per_hour": 0.4}}})
    assert notes(world) == ["Costs 0.05 an hour."]
