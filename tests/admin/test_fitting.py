from dataclasses import replace

from gpu_spawner.admin.fitting import Fitting, most_that_fit
from gpu_spawner.admin.week import Use, bars, rows_of_servers
from gpu_spawner.claims.durations import NO_END
from tests.support.nodes import a100, t4
from tests.support.simulation import Simulation

MINUTE, HOUR, WEEK = 60, 3600, 7 * 24 * 3600
LESSON = HOUR, 3 * HOUR


def world_of(*nodes, servers=(), **config):
    """`servers` has their names and counts, oldest first."""
    world = Simulation(*nodes, config=config, groups={"student": ["class"], "pupil": ["school"]})
    for name, count in dict(servers).items():
        world.advance(1)
        world.ask(name, count)
    world.now = 0.0
    return world


def would_fit(world, count, *times, **options):
    before = world.calendar
    world.book("new", count, *times, **options)
    new, world.calendar = world.calendar.bookings[-1], before
    return most_that_fit(new, before, world.snapshot, world.config, world.now)


def fitting_of(world):
    return Fitting(world.claims, world.snapshot, world.config, world.calendar, world.now)


def stops(world, **options):
    found = fitting_of(world).stops_for(world.calendar.bookings[-1], **options)
    return {name: end.at for name, end in found.items()}


def test_a_booking_is_judged_on_capacity_in_its_worst_week():
    world = world_of(a100(cards=8), t4(), servers={"ada": 8})
    world.book("exam", 5, (30 * WEEK + 2 * HOUR, 30 * WEEK + 4 * HOUR), model="A100")
    world.book("other", 1, LESSON, model="T4")
    weekly = [(n * WEEK + HOUR, n * WEEK + 3 * HOUR) for n in range(40)]
    assert would_fit(world, 8, *weekly, model="A100") == (3, ["exam"])
    assert would_fit(world, 9, *weekly[:30], model="A100") == (8, [])
    assert would_fit(world, 8, (30 * WEEK, 30 * WEEK + 2 * HOUR), model="A100") == (8, [])


def test_a_booking_of_any_gpu_leaves_a_narrower_one_its_own():
    world = world_of(a100(cards=2), t4(cards=2))
    world.book("any", 3, (0, 2 * HOUR), model="nvidia")
    assert would_fit(world, 2, LESSON, model="A100") == (1, ["any"])


def test_a_booking_that_has_lost_its_nodes_keeps_no_other_out():
    world = world_of(t4(cards=2))
    world.book("lost", 4, LESSON, model="A100")
    assert would_fit(world, 2, LESSON, model="T4") == (2, [])


def test_a_pool_counts_up_to_its_limit():
    pool = {"model": "A10G", "per_node": 2, "node_selector": {"pool": "a"}}
    assert would_fit(world_of(pools=[pool | {"max_nodes": 3}]), 9, LESSON, model="A10G")[0] == 6
    assert would_fit(world_of(pools=[pool]), 900, LESSON, model="A10G")[0] == 900


def test_only_as_many_servers_as_are_needed_stop_and_the_newest_go_first():
    world = world_of(a100(cards=8), servers={"old": 1, "big": 3, "new": 1, "newest": 1, "student": 1})
    for count, expected in ((2, []), (4, ["newest", "new"]), (5, ["big"]), (6, ["newest", "big"])):
        world.calendar = replace(world.calendar, bookings=())
        world.book("class", count, LESSON)
        assert stops(world) == dict.fromkeys(expected, HOUR)
        in_the_way = fitting_of(world).in_the_way(world.calendar.bookings[0])
        assert [claim.id for claim in in_the_way] == ["newest", "new", "big", "old"] * bool(expected)
    assert stops(world, among={"old", "student"}) == {"old": HOUR}


def test_a_stop_never_cuts_the_warning_short_and_asking_twice_stops_no_more():
    world = world_of(a100(cards=3), servers={"ada": 1, "bob": 1, "cy": 1})
    world.book("class", 1, (MINUTE, HOUR))
    fitting, (booking,) = fitting_of(world), world.calendar.bookings
    assert (ends := fitting.stops_for(booking)) == {"cy": (10 * MINUTE, "booking")}
    assert replace(fitting.with_ends(ends), now=30).stops_for(booking) == {}
    world.book("short", 1, (0, MINUTE))
    assert stops(world) == {}


def test_a_server_that_runs_under_another_booking_is_not_stopped():
    world = world_of(a100(cards=2), servers={"ada": 1, "pupil": 1})
    world.book("school", 1, (0, 4 * HOUR))
    world.book("class", 1, LESSON)
    assert stops(world) == {"ada": HOUR}


def test_a_server_whose_end_is_lifted_stops_for_the_next_booking_that_needs_it():
    world = world_of(a100(cards=2))
    world.book("class", 2, LESSON)
    for name in ("ada", "bob"):
        world.advance(1)
        world.ask(name)
    world.calendar = replace(world.calendar, bookings=())
    world.book("school", 1, (5 * HOUR - 2, 6 * HOUR))
    lifted = fitting_of(world).with_ends(dict.fromkeys(world.claims, NO_END))
    found = lifted.stops(world.calendar.bookings, dict.fromkeys(world.claims, HOUR))
    assert found == {"bob": (5 * HOUR, "booking")}


def test_a_timetable_sums_up_the_servers_that_it_does_not_name():
    uses = [Use(f"user{n}", "", 2, -n, 100 - n if n < 10 else float("inf")) for n in range(3000)]
    rows = rows_of_servers(uses)
    assert [row.first.user for row in rows[:6]] == [f"user{n}" for n in range(9, 3, -1)]
    assert [row[1:] for row in rows[6:]] == [(4, 8, -3, 100), (2990, 5980, -2999, float("inf"))]
    drawn = bars("busy", [(-5, 0), (-5, 20), (50, 50.01), (150, float("inf")), (200, 300)], [0, 200])
    assert [(bar.start, bar.length) for bar in drawn] == [(0, 10), (25, 0.3), (75, 25)]
