"""`gpu-spawner usage` on a ledger's file. tests/hub/test_ledger.py has it ask a hub."""

import json
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.cli.usage import _api_of
from gpu_spawner.sandbox.processes import free_port
from gpu_spawner.usage.queries import Store
from tests.support.records import SHARED_T4, at, record


@pytest.fixture
def ledger(tmp_path):
    path = tmp_path / "100% of a ledger?.sqlite"
    Store(str(path)).write(
        [
            record("ada", 0, 30, groups=["ml"], known=10, busy=4, idle_stop_at=at(29)),
            record("=[red]\x1b", 1, 3, SHARED_T4),
        ]
    )
    return path


def usage(*arguments, **environment):
    environment = {"JUPYTERHUB_API_URL": None, "JUPYTERHUB_API_TOKEN": None, **environment}
    return CliRunner().invoke(main, ["usage", *map(str, arguments)], env=environment, catch_exceptions=False)


def test_the_table(ledger):
    assert [" ".join(line.split()) for line in usage("--ledger", ledger).stdout.splitlines()] == [
        "USER MODEL MODE SERVERS GPU-HOURS BUSY HOURS BUSY IDLE STOPS",
        "ada A100 exclusive 1 60.00 8.00 40% 1",
        "=[red] T4 shared 1 0.50 unknown unknown 0",
    ]
    assert "(none)" in usage("--ledger", ledger, "--by", "Group").stdout
    assert "No GPU-hours" in usage("--ledger", ledger, "--until", "2026-03-02").stdout


def test_a_bill(ledger):
    paid = {"account": "vision", "price": 100}
    Store(str(ledger)).add([record("josé", 0, 10, **paid), record("ada", 2, 6, SHARED_T4, **paid)])
    table = usage("--ledger", ledger, "--by", "account,user", "--until", "2026-03-03").stdout
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "ACCOUNT USER MODEL MODE SERVERS GPU-HOURS BUSY HOURS BUSY COST",
        "(none) ada A100 exclusive 1 48.00 6.40 40% no price",
        "(none) =[red] T4 shared 1 0.50 unknown unknown no price",
        "(none) (total) 2 48.50 6.40 40% no price",
        "vision josé A100 exclusive 1 20.00 unknown unknown 2,000.00",
        "vision ada T4 shared 1 1.00 unknown unknown 100.00",
        "vision (total) 2 21.00 unknown unknown 2,100.00",
        "(total) 4 69.50 6.40 40% 2,100.00",
    ]
    assert json.loads(usage("--ledger", ledger, "--json").stdout)["total"]["cost"] == 2100
    assert "\njosé," in usage("--ledger", ledger, "--excel").stdout_bytes.decode("utf-8-sig")


def test_the_rounded_costs_of_a_bill_add_up(ledger):
    prices = {("vision", "al"): 0.502, ("vision", "bob"): 0.5015, ("nlp", "cy"): 0.5022}  # for two cards
    Store(str(ledger)).add(
        [record(user, 0, 1, account=account, price=price) for (account, user), price in prices.items()]
    )
    table = usage("--ledger", ledger, "--by", "account,user").stdout
    costs = {tuple(words[:2]): words[-1] for words in map(str.split, table.splitlines()[1:])}
    assert [costs["vision", each] for each in ("al", "bob", "(total)")] == ["1.01", "1.00", "2.01"]
    assert (costs["nlp", "(total)"], table.split()[-1]) == ("1.00", "3.01")


def test_json_and_csv_leave_the_file_as_it_was(ledger):
    before = ledger.read_bytes()
    (row,) = json.loads(usage("--ledger", ledger, "--json", "--since", "2026-03-03").stdout)["usage"]
    assert (row["user"], row["gpu_hours"], row["busy_gpu_hours"]) == ("ada", 12, 1.6)
    url = f"sqlite:///{ledger.rename(moved := ledger.with_name('plain.sqlite'))}"
    assert usage("--ledger", url, "--csv").stdout.splitlines()[1:] == [
        "ada,A100,exclusive,60,8,20,1,1,0,",
        "'=[red] ,T4,shared,0.5,,0,1,0,0,",
    ]
    assert moved.read_bytes() == before


def test_what_is_no_ledger_is_neither_made_nor_changed(tmp_path):
    (text := tmp_path / "text").write_text("not a database " * 20)
    with closing(sqlite3.connect(other := tmp_path / "jupyterhub.sqlite")) as database:
        database.execute("CREATE TABLE users (name)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for location, words in (
        (tmp_path / "missing", "there is no such file"),
        (tmp_path, "there is no such file"),
        (text, "file is not a database"),
        (other, "there is no ledger in that database"),
        ("mysql://hub:s3cret@127.0.0.1/hub", "mysql://127.0.0.1/hub cannot be used: only SQLite and"),
    ):
        result = usage("--ledger", location)
        assert (result.exit_code, result.stdout) == (1, "")
        assert words in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_mistakes_are_explained():
    nobody = f"http://127.0.0.1:{free_port()}"
    for result, words in (
        (usage(), "with --hub, or its ledger with --ledger"),
        (usage("--json", "--csv"), "not both"),
        (usage("--hub", nobody, "--ledger", "file"), "not both"),
        (usage("--ledger", "file", "--since", "March"), "since must be a date"),
        (usage("--hub", "127.0.0.1"), "--hub must be an address"),
        (usage("--hub", nobody), "Put a token in $JUPYTERHUB_API_TOKEN"),
        (usage(JUPYTERHUB_API_URL=nobody, JUPYTERHUB_API_TOKEN="t"), f"Cannot reach {nobody}/gpu/usage"),
    ):
        assert result.exit_code
        assert words in result.stderr


@pytest.mark.parametrize(
    "base", ["http://hub:8081", "https://example.org/jupyter", "https://example.org/hubs"]
)
@pytest.mark.parametrize("page", ["", "/", "/hub", "/hub/api/", "/hub/admin#/", "/hub/login?next=%2F"])
def test_any_of_the_hubs_addresses_will_do(base, page):
    assert _api_of(base + page) == f"{base}/hub/api"
