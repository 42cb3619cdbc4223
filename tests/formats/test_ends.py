"""A server's end, as format 2 keeps it in the hub's database."""

import asyncio
import logging
from types import SimpleNamespace

from jupyterhub import orm

from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.durations import NO_END
from gpu_spawner.cluster.lease import End
from gpu_spawner.hub.time_limits import TimeLimits

SAVED = [
    {"claim": "timed", "at": 1772451000.5, "reason": "time_limit", "spared_until": 1772451000.5},
    {"claim": "lifted", "at": None, "reason": "time_limit", "spared_until": None},
    {"claim": "spared", "spared_until": 1772451000},
    {
        "claim": "booked",
        "at": 1772447400,
        "reason": "booking",
        "spared_until": None,
        "otherwise": {"at": 1772451000, "reason": "time_limit"},
    },
]


def test_the_next_hub_reads_each_running_servers_end():
    async def read():
        controller = SimpleNamespace(listeners=[], set_end=ends.__setitem__)
        return TimeLimits(SimpleNamespace(db=db), controller, None, None, None, logging.getLogger())

    db, ends = orm.new_session_factory("sqlite:///:memory:")(), {}
    db.add_all(orm.Spawner(server=orm.Server(), state={"gpu_end": each}) for each in SAVED)
    db.add(orm.Spawner(state={"gpu_end": {**SAVED[0], "claim": "stopped"}}))
    db.commit()
    limits = asyncio.run(read())
    booked = End(1772447400, "booking")
    assert ends == {"timed": End(1772451000.5, "time_limit"), "lifted": NO_END, "booked": booked}
    assert limits.end_without_booking(Claim("booked", "ada", "", 1, end=booked)) == (1772451000, "time_limit")
