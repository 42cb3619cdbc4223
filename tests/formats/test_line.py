"""The line, as format 2 stores it. The file in v2/ never changes."""

import json
import logging
from pathlib import Path

import pytest
from sqlalchemy import insert, select

from gpu_spawner.admission.request import Request, Terms
from gpu_spawner.claims.asks import ChosenGpus, Draft, OwnGpus
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.store import read_line, write_line
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.k8s.selectors import Requirement, Term
from gpu_spawner.k8s.taints import Toleration
from gpu_spawner.store.database import Database
from gpu_spawner.store.location import make_engine
from gpu_spawner.store.schema import claims as table

HERE, LOG = Path(__file__).parent, logging.getLogger()
ROWS = json.loads((HERE / "v2" / "line.json").read_text())
POOL = Requirement("pool", "In", ("users",))
DEMAND = Demand(
    {"cpu": 2000, "pods": 1},
    selector=(POOL,),
    terms=(Term((Requirement("spot", "DoesNotExist"),)),),
    tolerations=(Toleration("dedicated", None, "NoSchedule"),),
    priority_class="users",
    preferred=((100, Term((POOL,))),),
    volumes=((Term((), (Requirement("metadata.name", "In", ("a100",)),)),),),
)
TERMS = Terms(duration=5400, borrow=True, account="vision")
REQUEST = Request(count=2, model="a100", mode="exclusive", min_memory_gb=39.5, wait="background", terms=TERMS)
RESTORED = {"has_waited": True, "has_spawn": False}
CLAIMS = [
    Claim(
        *("9d4e5f60", "ada", "train", 2, "waiting", "20260302T093000.000000-0000000007"),
        ask=ChosenGpus(REQUEST, (Draft(("A100",), DEMAND, frozenset({POOL})),)),
        joined_at=1772443800.5,
        is_change=True,
        starts_by=1772451000,
        starts_on="a100",
        **RESTORED,
    ),
    Claim(
        *("ae5f6071", "bob", "", 1, "held"),
        ask=OwnGpus("nvidia.com/gpu", Demand({"nvidia.com/gpu": 1}), is_fully_known=True),
        joined_at=1772443900,
        deadline=1772445700,
        held_until=1772444300,
        **RESTORED,
    ),
]


def store(database, rows):
    with database.transaction(is_write=True) as connection:
        connection.execute(insert(table), [{**row, "ask": json.dumps(row["ask"])} for row in rows])


@pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
def test_the_first_releases_database_gains_a_line_that_is_read_and_written_whole(url):
    with make_engine(url, must_exist=False).begin() as connection:
        for statement in (HERE / "v1" / "ledger.sql").read_text().split(";\n")[:-1]:
            connection.exec_driver_sql(statement)
    database = Database(url)
    assert read_line(database, LOG) == []
    store(database, ROWS[::-1])
    assert (line := read_line(database, LOG)) == CLAIMS
    assert line[0].ask.terms == TERMS  # They are left out of comparisons.

    write_line(database, CLAIMS)
    with database.transaction() as connection:
        rows = connection.execute(select(table).order_by(table.c.joined_at)).mappings()
        assert [{**row, "ask": json.loads(row["ask"])} for row in rows] == ROWS


def test_a_damaged_row_costs_only_its_own_place(tmp_path, caplog):
    database = Database(str(tmp_path / "ledger.sqlite"))
    store(database, [{**ROWS[0], "ask": {"request": 7}}, ROWS[1]])
    assert read_line(database, LOG) == CLAIMS[1:]
    assert "cannot read the place in line of ada" in caplog.text
