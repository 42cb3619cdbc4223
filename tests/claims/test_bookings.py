"""What a booking means for its members and for everyone else, with a made-up clock."""

from tests.support.nodes import a100, t4
from tests.support.simulation import Simulation

MINUTE, HOUR, WEEK = 60, 3600, 7 * 24 * 3600
STUDENTS = {f"student{n}": ["class"] for n in range(4)} | {"pupil": ["school"]}
NO_GPUS = [{"groups": ["class"], "max_gpus": 0}]
LESSON = HOUR, 3 * HOUR


def world_of(*nodes, limits=(), **config):
    world = Simulation(*nodes, config={"max_wait": "24h", "limits": list(limits), **config}, groups=STUDENTS)
    world.now = 0.0
    return world


def test_only_the_servers_on_the_booked_gpus_get_an_end_time():
    world = world_of(a100("a", 2), a100("b", 2))
    world.book("class", 2, LESSON)
    for name in ("ada", "bob", "cy", "di"):
        world.ask(name)
    assert [world.end(name) for name in ("ada", "bob", "cy", "di")] == [None, None, *[(HOUR, "booking")] * 2]


def test_a_booking_counts_on_gpus_that_come_free_in_time_and_leaves_the_idle_ones_open():
    world = world_of(t4("a"), t4("b"))
    assert world.ask("ada", duration="30m") == "a"
    world.book("class", 1, LESSON)
    world.ask("bob")
    assert world.end("bob") is None


def test_a_request_that_names_a_duration_is_not_cut_short_but_refused_or_promised_the_bookings_end():
    world = world_of(t4())
    world.book("class", 1, LESSON)
    assert world.ask("ada", duration="2h") == "booked"
    assert world.ended["ada"].refusal.cause == (
        "These GPUs are free now for up to 58 minutes, and then a booking begins."
    )
    world.wait("bob", duration="2h")
    assert world.claims["bob"].starts_by == 3 * HOUR
    assert world.ask("cy", duration="58m") == "t4"


def test_a_turn_in_line_is_not_wasted_on_the_last_minutes_before_a_booking():
    world = world_of(t4())
    world.book("class", 1, LESSON)
    world.ask("ada")
    world.wait("bob")
    world.run_for(55 * MINUTE)
    world.stop("ada")
    assert (world.state("bob"), world.claims["bob"].starts_by) == ("waiting", 3 * HOUR)


def test_what_the_members_leave_unused_stays_theirs():
    world = world_of(a100(cards=3))
    world.book("class", 2, (0, HOUR))
    assert [world.ask(name) for name in ("student0", "ada", "bob")] == ["a100", "a100", "booked"]
    world.stop("student0")
    assert world.wait("cy") == "waiting"
    world.run_for(HOUR)
    assert world.started_at["cy"] == HOUR


def test_members_go_before_the_line_and_whatever_their_limits_but_get_one_each_and_no_more_than_is_booked():
    world = world_of(a100(cards=4), t4(), limits=NO_GPUS)
    world.book("class", 2, LESSON, model="a100")
    world.hold("a100", gpus=2)
    assert world.ask("student0") == "limit"
    assert world.ended["student0"].refusal.instead == "Your group's next booking begins in 60 minutes."
    world.wait("large", 4)
    world.run_for(HOUR)
    assert [world.ask("student0", 2), world.ask("student0", model="t4")] == ["limit", "limit"]
    assert [world.ask("student0"), world.ask("student0/more"), world.ask("student1")] == [
        "a100",
        "limit",
        "a100",
    ]
    world.stop("job")
    assert [world.ask("student2"), world.wait("student3")] == ["taken", "waiting"]
    world.stop("student0")
    assert world.state("student3") == "a100"


def test_a_booking_can_allow_more_than_one_each():
    world = world_of(a100(cards=4), limits=NO_GPUS)
    world.book("class", 4, (0, HOUR), per_user=2)
    assert [world.ask("student0", 2), world.ask("student1", 3)] == ["a100", "limit"]


def test_afterwards_a_members_server_goes_on_only_if_their_limits_allow():
    limits = [{"max_duration": "30m"}, {"users": ["student0"], "max_gpus": 0}]
    world = world_of(a100(cards=2), limits=limits)
    world.book("class", 2, (0, HOUR), (WEEK, WEEK + HOUR))
    for name in ("student0", "student1"):
        world.ask(name)
    assert [world.end("student0"), world.end("student1")] == [(HOUR, "booking_over"), (HOUR, "time_limit")]
    world.run_for(50 * MINUTE)
    assert world.extend("student0", 30 * MINUTE).reason == "limit"
    assert world.extend("student1", 30 * MINUTE) is None


def test_a_member_who_comes_early_is_not_stopped_for_their_own_booking():
    world = world_of(a100(cards=2))
    world.book("class", 2, LESSON)
    world.ask("student0")
    world.ask("ada")
    assert [world.end("student0"), world.end("ada")] == [None, (HOUR, "booking")]


def test_a_members_server_ends_for_the_next_groups_booking():
    world = world_of(t4())
    world.book("class", 1, (0, HOUR))
    world.book("school", 1, (HOUR, 2 * HOUR))
    world.ask("student0")
    assert world.end("student0") == (HOUR, "booking")
    world.run_for(HOUR)
    assert world.ask("pupil") == "t4"


def test_a_member_waits_unasked_for_a_server_that_is_being_stopped_even_if_the_hub_has_no_line():
    world = world_of(t4(), limits=NO_GPUS, max_waiting=0)
    world.book("class", 1, LESSON)
    world.ask("ada")
    world.advance(HOUR)
    assert world.ask("student0") == "waiting"
    world.stop("ada")
    assert world.state("student0") == "t4"


def test_a_member_may_wait_for_the_booking_to_begin_even_across_a_restart():
    world = world_of(t4(), limits=NO_GPUS)
    world.book("class", 1, LESSON)
    world.wait("student0")
    world.restart_hub()
    assert (world.resume("student0"), world.claims["student0"].starts_by) == ("waiting", HOUR)
    world.run_for(HOUR)
    assert world.started_at["student0"] == HOUR


def test_a_member_whose_server_runs_has_a_booked_gpu_held():
    world = world_of(t4(), limits=NO_GPUS)
    world.book("class", 1, (0, HOUR))
    assert world.change("student0", wait=False) == "held"
    assert world.ask("student1") == "taken"
    assert world.resume("student0+") == "t4"


def test_an_extension_may_not_run_into_a_booking_unless_another_gpu_can_serve_that():
    world = world_of(t4("a"), t4("b"))
    world.book("class", 1, LESSON)
    world.ask("ada", duration="30m")
    assert world.extend("ada", 2 * HOUR) is None
    world.ask("bob", duration="30m")
    refusal = world.extend("bob", 2 * HOUR)
    assert refusal.message == "Your GPUs are needed for a booking. You can have up to 1 hour from now."


def test_a_new_booking_comes_before_a_promise():
    world = world_of(t4())
    world.ask("ada", duration="1h")
    world.wait("bob", duration="1h")
    world.book("class", 1, LESSON)
    assert world.claims["bob"].starts_by == 3 * HOUR


def test_two_bookings_that_meet_only_months_from_now_both_count_today():
    world = world_of(a100(cards=2))
    world.book("class", 1, *((HOUR + n * WEEK, 2 * HOUR + n * WEEK) for n in range(20)))
    world.book("school", 1, (HOUR + 12 * WEEK, 2 * HOUR + 12 * WEEK))
    world.ask("ada")
    assert world.end("ada") == (HOUR + 12 * WEEK, "booking")


def test_a_member_who_may_have_a_gpu_only_by_the_booking_ends_with_it_though_another_follows():
    world = world_of(t4(), limits=NO_GPUS)
    world.book("class", 1, (0, HOUR))
    world.book("school", 1, (HOUR, 2 * HOUR))
    world.ask("student0")
    assert world.end("student0") == (HOUR, "booking_over")


def test_a_booking_of_any_model_leaves_another_booking_the_only_model_that_it_can_use():
    world = world_of(a100("a", 1), t4("b"))
    world.book("class", 1, (0, 2 * HOUR))
    world.book("school", 1, (HOUR, 2 * HOUR), model="a100")
    assert (world.ask("ada"), world.end("ada")) == ("a", (HOUR, "booking"))


def test_the_earlier_of_two_bookings_leaves_the_later_the_gpu_that_stays_free_for_longer():
    world = world_of(t4("a"), a100("b", 1))
    world.ask("ada", model="t4", duration="1h")
    world.book("class", 1, (0, 2 * HOUR))
    world.book("school", 1, (HOUR, 3 * HOUR))
    world.wait("bob", model="a100", duration="4h")
    assert world.claims["bob"].starts_by == 2 * HOUR
    world.stop("ada")
    assert world.claims["bob"].starts_by == 2 * HOUR


def test_a_short_server_of_a_member_takes_a_gpu_that_its_booking_can_keep_to_the_end():
    world = world_of(a100("a", 2), t4("b"), limits=NO_GPUS)
    world.book("class", 1, (0, 2 * HOUR))
    world.book("school", 1, (HOUR, 3 * HOUR), model="t4")
    assert world.ask("student0", duration="20m") == "a"


def test_a_member_is_promised_the_start_only_if_the_booking_is_sure_of_a_gpu_for_them():
    world = world_of(a100(cards=3), limits=[{"users": ["student1", "student2"], "max_gpus": 0}])
    world.ask("ada")
    world.book("class", 3, LESSON)
    world.ask("student0")
    for name in ("student1", "student2"):
        world.wait(name)
    assert [world.claims[name].starts_by for name in ("student1", "student2")] == [HOUR, None]


def weekly(weeks):
    return ((24 * HOUR + n * WEEK, 26 * HOUR + n * WEEK) for n in range(weeks))


def test_a_default_that_never_fits_between_the_lessons_is_cut_short_for_a_waiter_too():
    world = world_of(t4(), limits=[{"max_duration": "7d"}])
    world.book("class", 1, *weekly(10))
    world.ask("ada", duration="1h")
    world.wait("bob")
    assert world.claims["bob"].starts_by == HOUR
    world.run_for(HOUR)
    assert world.end("bob") == (24 * HOUR, "booking")


def test_a_request_that_never_fits_between_the_lessons_is_promised_the_end_of_the_last():
    world = world_of(t4())
    world.book("class", 1, *weekly(10))
    world.change("ada", duration="10d")
    assert world.claims["ada+"].starts_by == 26 * HOUR + 9 * WEEK


def test_a_member_who_asks_for_more_than_the_booking_is_told_what_is_left_of_it():
    world = world_of(t4(), limits=NO_GPUS)
    world.book("class", 1, (0, HOUR))
    world.ask("student0", duration="20m")
    assert world.extend("student0", 2 * HOUR).instead == "You can have up to 1 hour from now."
    assert world.extend("student0", HOUR) is None
