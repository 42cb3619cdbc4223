"""Who pays: the limits under each account, what counts against them, and when hours and budgets run out."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gpu_spawner.admission.limits import Source, allowance_of
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import Held
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.config.schema import parse_config
from gpu_spawner.usage.buffer import Buffer
from gpu_spawner.usage.meters import Meter, Meters, end_of_use
from gpu_spawner.usage.period import month_start, next_month, next_week
from gpu_spawner.usage.rules import DAY, price_of
from tests.support.records import SHARED_T4, at, record

CONFIG = parse_config(
    {
        "accounts": {"vision": {"budget_per_month": 100}, "cs101": {}},
        "reservations": [{"name": "own", "groups": "vision"}],
        "limits": [
            {"max_gpus": 2, "default_duration": "4h"},
            {"groups": "vision", "max_gpus": 4, "group_max_gpus": 6},
            {"groups": "cs101", "max_gpus": 1, "modes": "shared", "gpu_hours_per_week": 10},
            {"groups": "cs101", "group_max_gpus": 3, "max_duration": "2h"},
            {"groups": "staff", "group_max_gpus": 9, "models": "T4"},
            {"groups": "guests", "max_gpus": 0},
        ],
    }
)
BOTH = ["cs101", "vision", "staff"]


def under(account, groups=BOTH, **use):
    (allowance,) = allowance_of("ada", groups, CONFIG).choices(account)
    return replace(allowance, **use)


def test_each_account_has_its_own_rules_and_those_of_the_groups_that_do_not_pay():
    first = allowance_of("ada", BOTH, CONFIG)
    vision, cs101 = first.accounts
    assert first == replace(vision, accounts=(vision, cs101))
    assert (vision.max_gpus, vision.modes, vision.gpu_hours_per_week) == (4, None, None)
    assert (cs101.max_gpus, cs101.modes, cs101.gpu_hours_per_week) == (1, ["shared"], 10)
    assert (vision.group_caps, vision.budget_per_month) == ({"vision": 6, "staff": 9}, 100)
    assert (cs101.group_caps, cs101.budget_per_month) == ({"cs101": 3, "staff": 9}, None)
    assert (vision.default_duration, cs101.default_duration) == (4 * 3600, 2 * 3600)
    assert (cs101.models, cs101.reservations) == (vision.models, vision.reservations) == (["T4"], {"own"})
    assert vision.sources == {
        "default_duration": Source(0, None),
        "max_gpus": Source(1, "vision"),
        "models": Source(4, "staff"),
    }
    assert cs101.cap_sources == {"cs101": Source(3, "cs101"), "staff": Source(4, "staff")}
    assert first.choices("staff") == ()
    assert [each.account for each in allowance_of("bob", ["staff"], CONFIG).choices(None)] == [None]


@pytest.mark.parametrize(
    ("allowance", "count", "ending"),
    [
        (under("cs101"), 2, "your limit is 1. That limit is set for your group cs101."),
        (under("cs101", held=1), 1, "Stop one of them first. That limit is set for your group cs101."),
        (under("cs101", hours_used=10), 1, "without a GPU. That limit is set for your group cs101."),
        (under(None, ["guests"]), 1, "ask your admin. That limit is set for your group guests."),
        (under(None, []), 3, "This server asks for 3 GPUs, but your limit is 2."),
        (
            under("vision", group_held={"vision": 6}),
            1,
            "your group vision is 6 GPUs at a time, and it pays for 6. This server asks for 1.",
        ),
        (
            under("vision", spent=100),
            1,
            "The account vision has spent all of its budget of 100.00 for this month. "
            "A new month begins on the 1st at 00:00 UTC. Until then, you can start without a GPU.",
        ),
    ],
)
def test_a_refusal_names_the_group_whose_rule_it_was(allowance, count, ending):
    assert allowance.why_not(count).endswith(ending)


def test_a_paying_group_counts_what_it_pays_for_and_servers_that_name_no_account():
    claims = [
        Claim("1", "ada", "", 2, "running", account="vision"),
        Claim("2", "ada", "", 1, "waiting", account="cs101", is_change=True),
        Claim("3", "ada", "old", 4, "running"),
        Claim("4", "bob", "", 8, "running", account="cs101"),
        Claim("5", "left", "", 16, "running", account="vision"),
        Claim("6", "other", "", 32, "running"),
        Claim("7", "bob", "gone", 64, "stopping", account="vision"),
    ]
    members = dict.fromkeys(BOTH, frozenset({"ada", "bob"}))
    allowance = under("vision", accounts=(under("vision", members=members), under("cs101", members=members)))
    allowance = replace(allowance, members=members)

    def counts(held, apart_from):
        return [(each.held, each.group_held) for each in held.against(allowance, "ada", apart_from).accounts]

    one_by_one = Held(())
    for claim in claims:
        counts(one_by_one, None)
        one_by_one.add(claim)
    for held in (Held(claims), one_by_one):
        assert counts(held, None) == [(6, {"vision": 22, "staff": 14}), (5, {"cs101": 13, "staff": 14})]
        assert counts(held, "") == [(4, {"vision": 20, "staff": 12}), (4, {"cs101": 12, "staff": 12})]


def test_a_limit_for_everyone_counts_the_servers_of_every_account():
    config = parse_config({"accounts": {"a": {}, "b": {}}, "limits": [{"max_gpus": 1}]})
    held = Held([Claim("1", "ada", "", 1, "running", account="a")])
    choices = held.against(allowance_of("ada", ["a", "b"], config), "ada", None).accounts
    assert [each.left for each in choices] == [0, 0]


def test_the_months_costs_outlast_the_week_and_begin_anew_on_the_first():
    paid, kept = {"account": "vision", "price": 1.5}, Buffer()
    kept.recover([record("ada", -30, -20, **paid), record("bob", 1, 2), record("cy", 1, 5, **paid)], [])
    kept.begin(record("ada", 200, 200, SHARED_T4, **paid))
    kept.settle((), at(208))
    assert list(kept.written) == ["ada--30", "cy-1"]
    meters = kept.meters(at(208))
    assert meters.cost("vision") == (1.5 * (2 * 4 + 2 * 4 + 0.25 * 8), 1.5 * 0.25)  # March began at -24
    assert [meters.hours("ada", payer).used for payer in (None, "vision", "cs101")] == [2, 2, 0]
    assert kept.meters(at(30 * 24 + 4)).cost("vision").used == 1.5


def test_months():
    new_year = datetime(2027, 1, 1, tzinfo=UTC).timestamp()
    assert next_month(new_year - 0.5) == month_start(new_year) == month_start(new_year + 30 * DAY) == new_year
    assert next_month(new_year + 31 * DAY) == new_year + 59 * DAY


@pytest.mark.parametrize(
    ("meter", "limit", "now", "not_before", "expected"),
    [
        (Meter(4, 2), 10, 1, 0, 4),
        (Meter(12, 2), 10, 1, 0, 1),
        (Meter(4, 2), 10, 166, 0, 168 + 5),
        (Meter(12, 2), 10, 1, 3, 3),
        (Meter(12, 2), 10, 167, 169, 168 + 5),
        (Meter(0, 1), 168, 0, 0, None),
        (Meter(12, 0), 10, 1, 0, None),
    ],
)
def test_when_a_limit_runs_out(meter, limit, now, not_before, expected):
    assert meter.runs_out(limit, at(now), next_week, at(not_before)) == (expected and at(expected))


@pytest.mark.parametrize(
    ("claim_id", "lease", "expected"),
    [
        ("ada-0", Lease(account="cs101", gpu_hours_per_week=10), End(at(5), "hours")),
        ("ada-0", Lease(account="cs101", gpu_hours_per_week=4), End(at(5), "hours")),
        ("ada-0", Lease(account="cs101", gpu_hours_per_week=20), End(at(10), "hours")),
        ("ada-0", Lease(account="cs101", gpu_hours_per_week=10, booked_until=at(7)), End(at(7), "hours")),
        ("ada-0", Lease(account="cs101", budget_per_month=1), None),
        ("ada-1", Lease(account="vision", gpu_hours_per_week=1), None),
        ("ada-1", Lease(account="vision", budget_per_month=50), End(at(11), "budget")),
        ("ada-1", Lease(account="vision", budget_per_month=200), End(at(21), "budget")),
        ("ada-2", Lease(account="vision", budget_per_month=100), None),
    ],
)
def test_a_limit_ends_a_server_only_if_it_started_with_one_and_there_still_is_one(claim_id, lease, expected):
    records = [
        record("ada", 0, 0, account="cs101", price=1, is_open=True),
        record("ada", 1, 1, account="vision", price=2, is_open=True),
        record("bob", 1, 1, account="vision", price=3, is_open=True),
        record("ada", 2, 2, account="vision", is_open=True),
    ]
    claim, allowance = Claim(claim_id, "ada", "", 2, "running"), allowance_of("ada", BOTH, CONFIG)
    for now in (2, 2.123456789, 3):
        assert end_of_use(claim, lease, allowance, CONFIG, Meters(records, at(now))) == expected


def test_the_server_of_an_account_that_its_user_has_left_is_not_ended_by_anothers_hours():
    meters = Meters([record("ada", 0, 0, account="cs101", is_open=True)], at(9))
    claim, allowance = Claim("other", "ada", "", 2, "running"), allowance_of("ada", ["cs101"], CONFIG)
    assert end_of_use(claim, Lease(account="vision", gpu_hours_per_week=1), allowance, CONFIG, meters) is None
    assert end_of_use(claim, Lease(gpu_hours_per_week=1), allowance, CONFIG, meters) == End(at(9), "hours")


def test_a_price_comes_from_the_last_entry_that_has_one():
    models = {"A100": {"price_per_hour": 2}, "A100 80GB": {"price_per_hour": 0}, "SXM4": {}}
    known = ["A100-SXM4-40GB", "A100-SXM4-80GB", "T4"]
    assert [price_of(model, known, parse_config({"models": models})) for model in known] == [2, 0, None]
