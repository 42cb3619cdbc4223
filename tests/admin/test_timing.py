from types import SimpleNamespace

from gpu_spawner.admin.fitting import Fitting
from gpu_spawner.admin.overview import make_overview
from gpu_spawner.admin.timing import Timing
from tests.support.nodes import t4
from tests.support.simulation import Simulation

HOUR = 3600


def timing_of(world):
    fitting = Fitting(world.claims, world.snapshot, world.config, world.calendar, world.now)
    bookings = SimpleNamespace(has_read=True, fitting=lambda: fitting, coming=dict)
    overview = make_overview(world.snapshot, world.calendar.drafts(world.snapshot), world.config, ())
    return Timing(bookings, None, overview, "UTC", lambda scope: True)


def test_a_waiters_bar_ends_where_a_booking_will_end_its_server():
    config = {"max_wait": "24h", "limits": [{"groups": ["class"], "max_gpus": 0}]}
    world = Simulation(t4(), config=config, groups={"student": ["class"]})
    world.now = 0.0
    world.book("class", 1, (3 * HOUR, 5 * HOUR))
    world.ask("ada", duration="1h")
    world.wait("bob")
    world.wait("student")
    (table,) = timing_of(world).timetables.values()
    assert [(use.user, use.start / HOUR, use.end / HOUR) for use in table.line] == [
        ("bob", 1, 3),
        ("student", 3, 5),
    ]


def test_a_promised_time_is_rounded_up():
    timing = timing_of(Simulation(t4()))
    assert [timing.by(HOUR), timing.by(HOUR + 1)] == ["01:00", "01:01"]
