from datetime import UTC, datetime

import pytest

from gpu_spawner.admin.series import parse_series
from gpu_spawner.k8s.documents import InputError

CLASS = {
    "name": "cs101",
    "groups": ["class"],
    "gpu_model": "T4",
    "gpu_count": 30,
    "start": "2027-03-16T10:00",
    "end": "2027-03-16T12:00",
    "timezone": "Europe/Berlin",
}


def in_utc(**keys):
    times = parse_series(CLASS | keys).to_booking().times
    return [" ".join(f"{datetime.fromtimestamp(at, UTC):%m-%d %H:%M}" for at in each) for each in times]


def test_a_series_keeps_its_local_time_when_the_clocks_change():
    expected = ["03-16 09:00 03-16 11:00", "03-23 09:00 03-23 11:00", "03-30 08:00 03-30 10:00"]
    assert in_utc(weekly_until="2027-03-30") == expected
    assert in_utc(weekly_until="2027-03-29") == expected[:2]
    assert in_utc(weekly_until="2027-03-29T23:30Z", start="2027-03-16T09:00Z") == expected
    assert in_utc() == expected[:1]


@pytest.mark.parametrize(
    ("start", "end", "until", "second"),
    [
        ("03-21T02:30", "03-21T03:15", "03-28", "03-28 01:30 03-28 02:15"),  # The start is skipped.
        ("03-21T01:00", "03-21T02:30", "03-28", "03-28 00:00 03-28 01:30"),  # The end is skipped.
        ("03-21T01:00", "03-21T05:00", "03-28", "03-28 00:00 03-28 03:00"),
        ("10-24T02:30", "10-24T04:00", "10-31", "10-31 00:30 10-31 03:00"),  # The start comes twice.
        ("10-31T02:40+02:00", "10-31T02:10+01:00", "11-07", "11-07 01:40 11-07 02:10"),
    ],
)
def test_times_that_do_not_exist_or_exist_twice(start, end, until, second):
    assert in_utc(start=f"2027-{start}", end=f"2027-{end}", weekly_until=f"2027-{until}")[1] == second


def test_what_is_stored_gives_the_same_times():
    series = parse_series(CLASS | {"start": "2027-10-31T02:30+01:00", "end": "2027-10-31T04:00"})
    assert parse_series(series.to_json()).to_booking().times == series.to_booking().times


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpu_cont": 1}, "'gpu_cont' is not a key of a booking. Did you mean gpu_count?"),
        ({"gpu_model": None}, "gpu_model is required."),
        ({"name": "../x"}, "name: use up to 63 letters"),
        ({"groups": []}, "groups: the list should have at least 1 item"),
        ({"groups": [f"g{n}" for n in range(51)]}, "groups: the list should have at most 50"),
        ({"gpu_count": 0}, "gpu_count: should be greater than or equal to 1"),
        ({"gpu_count": True}, "gpu_count: should be a number"),
        ({"gpu_count": 10_001}, "gpu_count: should be less than or equal to 10000"),
        ({"gpus_per_member": 31}, "gpus_per_member is more than gpu_count."),
        ({"gpu_mode": "shared", "gpu_mig_profile": "1g.5gb"}, "goes with gpu_mode mig"),
        ({"start": 1800000000}, "start: 1800000000 is not an ISO 8601 time"),
        ({"end": "9999-12-31T23:59-12:00"}, "end: the year must be from 2000 to 2999"),
        ({"end": "2027-03-16T10:00"}, "The end must be after the start"),
        ({"end": "2028-04-16T10:00"}, "by at most 366 days"),
        ({"end": "2027-03-28T02:30"}, "The end does not exist in Europe/Berlin"),
        ({"end": "2027-03-23T10:00", "weekly_until": "2027-05-01"}, "shorter than a week"),
        ({"weekly_until": "2027-03-15"}, "weekly_until must be the start's day"),
        ({"weekly_until": "2028-04-01"}, "at most 366 days later"),
        ({"timezone": "Europe"}, "timezone: 'Europe' is not the name of a time zone"),
        ({"timezone": None}, "Give a timezone"),
        (
            {
                "timezone": None,
                "start": "2027-03-16T10:00+01",
                "end": "2027-03-16T12:00Z",
                "weekly_until": "2027-04-01",
            },
            "A weekly booking needs a timezone",
        ),
    ],
)
def test_a_bad_booking_is_refused_with_the_cause(keys, message):
    with pytest.raises(InputError) as error:
        parse_series(CLASS | keys)
    assert message in str(error.value)


def test_a_bad_group_is_not_also_called_a_missing_one():
    with pytest.raises(InputError) as error:
        parse_series(CLASS | {"groups": [None], "gpu_count": None})
    assert str(error.value) == "groups: should be a valid string. gpu_count is required."
