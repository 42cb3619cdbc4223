"""The table of bookings, as docs/formats.md describes it."""

import json
import logging

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from gpu_spawner.admin.series import parse_series
from gpu_spawner.hub.bookings import StoredBookings
from gpu_spawner.store.location import make_engine

STORED = {
    "name": "Übung 1",
    "groups": ["class"],
    "gpu_model": "A100",
    "gpu_mode": "mig",
    "gpu_mig_profile": "1g.5gb",
    "gpu_count": 30,
    "gpus_per_member": 1,
    "start": "2027-03-16T10:00:00+01:00",
    "end": "2027-03-16T12:00:00+01:00",
    "weekly_until": "2027-07-13",
    "timezone": "Europe/Berlin",
}


@pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
def test_the_next_hub_reads_the_bookings_and_leaves_out_a_damaged_one(url, caplog):
    with Session(make_engine(url, must_exist=False)) as db:
        stored = StoredBookings(db, logging.getLogger(__name__))
        assert stored.read() == []
        insert = text("INSERT INTO gpu_spawner_bookings (name, booking) VALUES (:name, :booking)")
        db.execute(insert, {"name": STORED["name"], "booking": json.dumps(STORED)})
        db.execute(insert, {"name": "damaged", "booking": "{"})
        stored.write([], parse_series(STORED | {"name": "gone"}))
        stored.write(["gone"], parse_series(STORED | {"name": "new"}))
        found = {each.name: each.to_json() for each in stored.read()}
        assert found == {STORED["name"]: STORED, "new": STORED | {"name": "new"}}
        assert "leaves out the stored booking 'damaged'" in caplog.text
