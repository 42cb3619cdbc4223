"""The store, on SQLite, and on a real PostgreSQL and MySQL."""

import shutil
from dataclasses import astuple, replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from jupyterhub import orm
from sqlalchemy import inspect

from gpu_spawner.store import LedgerError, schema
from gpu_spawner.store.location import describe, folder_of, make_engine
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.reports import KEYS, Hours, total_of, totals_of
from gpu_spawner.usage.rules import HOUR, WEEK
from gpu_spawner.usage.samples import made_up_records
from tests.support.records import MONDAY, SHARED_T4, at, record

RECORDS = [
    record("ada", 0, 10, groups=["ml", "staff"], known=5, busy=1, idle_stop_at=at(9.5)),
    record("bob", 4, 12, SHARED_T4, idle_dry_run_at=at(5)),
    record("cy", 8, 9, groups=["ml"], known=1, busy=0),
    record("ada", 20, 21, groups=["ml"], is_open=True),
]
SECOND_VERSION = """
from alembic import op
from sqlalchemy import Column, Text
revision, down_revision = "next", {!r}
def upgrade():
    op.add_column("gpu_spawner_records", Column("more", Text))
"""


@pytest.fixture
def store(url):
    store = Store(url)
    store.write(RECORDS)
    return store


def figures(rows):
    assert all(row.pop("cost") is None for row in rows)
    return [tuple(row.values()) for row in rows]


def test_records_come_back_as_written_however_often(store):
    store.write(RECORDS)
    assert store.read() == RECORDS
    assert store.read(only_open=True) == RECORDS[3:]


def test_a_record_never_shrinks_and_one_that_is_left_out_is_closed(store):
    store.write([replace(RECORDS[0], groups=(), ended_at=at(1), known_seconds=0, idle_stop_at=None)])
    assert store.read() == [*RECORDS[:3], replace(RECORDS[3], is_open=False)]


def test_an_odd_name_keeps_nothing_from_being_written(store):
    store.write([record("o'; --é", 30, 31, server="a\0b", groups=["\0", "🚀"])])
    assert store.read()[-1] == record("o'; --é", 30, 31, server="ab", groups=["\0", "🚀"])


def test_usage_by_user_group_and_model(store):
    assert store.usage("user", 0, at(99))[0] == {
        "user": "ada",
        "model": "A100",
        "mode": "exclusive",
        "gpu_hours": 22,
        "busy_gpu_hours": 2,
        "known_gpu_hours": 10,
        "servers": 2,
        "idle_stops": 1,
        "idle_dry_runs": 0,
        "cost": None,
    }
    assert figures(store.usage("user", 0, at(99), {"bob", "cy"})) == [
        ("bob", "T4", "shared", 2, None, 0, 1, 0, 1),
        ("cy", "A100", "exclusive", 2, 0, 2, 1, 0, 0),
    ]
    assert figures(store.usage("group", 0, at(99))) == [
        ("ml", "A100", "exclusive", 24, 2, 12, 3, 1, 0),
        ("staff", "A100", "exclusive", 20, 2, 10, 1, 1, 0),
        (None, "T4", "shared", 2, None, 0, 1, 0, 1),
    ]
    assert [row["gpu_hours"] for row in store.usage("model", 0, at(99))] == [24, 2]
    assert store.usage("user", 0, at(99), set()) == []
    assert store.recent(at(9)) == RECORDS[:3]
    paid = [record("dee", start, start + 1, account="ml", price=0.5) for start in (-30, 1)]
    store.add([*paid, record("eve", 1, 2, account="ml"), record("eve", 160, 170)])
    assert store.recent(at(200))[0] == paid[1]
    assert store.recent_claims(at(200)) == {"dee-1", "eve-160"}


def test_a_bill_has_the_prices_first_recorded_and_its_rows_add_up_to_the_whole(store):
    paid = [
        record("ada", 30, 40, groups=["ml", "staff"], account="ml", price=1.5),
        record("ada", 41, 42, groups=["ml"], account="ml", price=4),
        record("bob", 30, 38, SHARED_T4, account="ml", price=0.5),
        record("bob", 40, 41, account="ML", price=0),
    ]
    store.add(paid)
    store.add([replace(each, account="other", price=99) for each in paid])

    def costs(by, since=0):
        rows = store.usage(by, since, at(99))
        return [(*(row[key] for key in KEYS[by][:-1]), row["gpu_hours"], row["cost"]) for row in rows]

    assert costs("account,user", at(35)) == [
        ("ml", "ada", "A100", 12, 23),
        ("ML", "bob", "A100", 2, 0),
        ("ml", "bob", "T4", 0.75, 0.375),
    ]
    assert costs("group")[:2] == [("ml", "A100", 46, 38), ("staff", "A100", 40, 30)]
    totals = totals_of("account", store.usage("account", 0, at(99)))
    by_account = [(row["account"], row["gpu_hours"], row["cost"]) for row in totals["accounts"]]
    assert by_account == [(None, 26, None), ("ml", 24, 39), ("ML", 2, 0)]
    assert totals["total"] == total_of(store.usage("model", 0, at(99)))
    assert totals["total"] == total_of(store.summary(0, at(99)).bill)
    assert (totals["total"]["servers"], totals["total"]["cost"]) == (8, 39)


def test_only_the_records_of_that_very_user_change_hands(store):
    store.add([record("ada", 30, 31, user_id="2"), record("Ada", 32, 33), record("adá", 34, 35)])
    assert store.read(only_open=True) == RECORDS[3:]
    assert len(store.owners()) == 6
    store.change_owners({("ada", None): ("bob", "1"), ("bob", None): ("ada", "3")})
    assert [(each.user, each.user_id) for each in store.read()] == [
        ("bob", "1"), ("ada", "3"), ("cy", None), ("bob", "1"), ("ada", "2"), ("Ada", None), ("adá", None),
    ]  # fmt: skip


def test_usage_is_clipped(store):
    assert figures(store.usage("user", at(6), at(8))) == [
        ("ada", "A100", "exclusive", 4, 0.4, 2, 1, 0, 0),
        ("bob", "T4", "shared", 0.5, None, 0, 1, 0, 0),
    ]
    assert store.usage("user", at(12), at(20)) == []
    assert store.usage("user", at(5), at(5)) == []


def test_the_summary_ranks_users_and_models(store):
    def rounded(ranking):
        return [(name, *(round(figure, 6) for figure in astuple(hours))) for name, hours in ranking]

    found = store.summary(0, at(11))
    assert rounded(found.by_user) == [("ada", 20, 2, 10), ("cy", 2, 0, 2), ("bob", 1.75, 0, 0)]
    assert rounded(found.by_model) == [("A100", 22, 2, 12), ("T4", 1.75, 0, 0)]
    assert (found.idle_stops, found.idle_dry_runs, store.summary(at(6), at(11)).idle_dry_runs) == (1, 1, 0)


def test_busy_hours_never_exceed_held_ones(store):
    store.write([record("dee", 50, 51, known=2, busy=2), record("eve", 50.5, 50.5)])
    rows = store.usage("user", at(50), at(60))
    assert [(row["gpu_hours"], row["busy_gpu_hours"]) for row in rows] == [(2, 2), (0, None)]


def test_over_time_agrees_with_a_report_for_each_span(store):
    assert store.over_time(at(2), at(11), 3) == [
        Hours(6.25, 0.6, 3),
        Hours(6.75, 0.6, 3),
        Hours(6.75, 0.4, 4),
    ]
    store.write(made_up_records({"ada": [], "bob": ["ml"]}, until=MONDAY, weeks=1))
    since, width = MONDAY - WEEK + 10 * HOUR, (WEEK - 30 * HOUR) / 17
    for index, span in enumerate(store.over_time(since, since + 17 * width, 17)):
        rows = store.usage("model", since + index * width, since + (index + 1) * width)
        expected = [
            sum(row[key] or 0 for row in rows) for key in ("gpu_hours", "busy_gpu_hours", "known_gpu_hours")
        ]
        assert span.held > 0
        assert [span.held, span.used, span.known] == pytest.approx(expected, abs=1e-4)


def test_the_migrations_make_the_tables_that_the_code_uses(store, url):
    with make_engine(url, must_exist=True).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.records.metadata) == []


def test_it_shares_a_database_with_the_hub(store, url):
    engine = make_engine(url, must_exist=True)
    for _ in range(2):  # the hub's first start, and its second
        with orm.new_session_factory(engine.url.render_as_string(hide_password=False))() as session:
            assert session.query(orm.User).count() == 0
            session.get_bind().dispose()
        assert Store(url).read() == RECORDS
    assert {"alembic_version", "users", schema.VERSION_TABLE} <= set(inspect(engine).get_table_names())


@pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)  # MySQL cannot undo an ALTER
def test_a_later_release_migrates_whole_or_not_at_all_and_this_one_then_leaves_it_alone(
    store, url, tmp_path, monkeypatch
):
    def columns():
        return [each["name"] for each in inspect(make_engine(url, True)).get_columns(schema.records.name)]

    second = SECOND_VERSION.format(schema._versions(schema.MIGRATIONS)[0])
    for name, text in (("broken", f"{second}    op.execute('nonsense')"), ("later", second)):
        shutil.copytree(schema.MIGRATIONS, tmp_path / name)
        (tmp_path / name / "versions" / "next.py").write_text(text)
    with monkeypatch.context() as release:
        release.setattr(schema, "MIGRATIONS", tmp_path / "broken")
        with pytest.raises(LedgerError, match="nonsense"):
            store.read()
        release.setattr(schema, "MIGRATIONS", tmp_path / "later")
        with pytest.raises(LedgerError, match="older than this release"):
            Store(url, is_owner=False).read()
        assert "more" not in columns()
        assert store.read() == RECORDS
        assert "more" in columns()

    with pytest.raises(LedgerError, match=r"version next.*upgrade gpu-spawner"):
        store.write([])
    monkeypatch.setattr(schema, "MIGRATIONS", tmp_path / "later")
    assert Store(url, is_owner=False).read() == RECORDS


def test_errors_have_no_password(postgres):
    url = postgres.new_database()
    assert Store(url.replace("postgresql:", "postgres:")).read() == []
    without = url.replace(f":{postgres.password}", "")
    assert Store(without, connect_args={"password": postgres.password}).read() == []  # the hub's `db_kwargs`
    for bad in (url.replace(postgres.password, "s3cret"), "postgresql://hub:s3cret@127.0.0.1:port/db"):
        with pytest.raises(LedgerError, match=r"The ledger at postgresql://127\.0\.0\.1:") as caught:
            Store(bad).read()
        assert "s3cret" not in str(caught.value)
    assert describe("postgresql://db/hub?password=s3c@ret") == "postgresql://db/hub"


@pytest.mark.parametrize(
    ("hub_db_url", "expected"),
    [
        ("sqlite:////srv/hub/jupyterhub.sqlite", "/srv/hub"),
        ("/srv/hub/plain.db", "/srv/hub"),
        ("sqlite:///file:/srv/hub/a.db?uri=true", "/srv/hub"),
        ("sqlite:///data/jupyterhub.sqlite", "{}/data"),
        ("sqlite://", None),
        ("sqlite:///:memory:", None),
        ("postgresql+psycopg2://hub@db/hub", None),
        ("mysql+pymysql://hub@db/hub", None),
    ],
)
def test_the_default_is_beside_the_hubs_file(hub_db_url, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert folder_of(hub_db_url) == (expected and Path(expected.format(tmp_path)))
