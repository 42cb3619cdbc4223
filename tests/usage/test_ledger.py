"""The ledger as it follows pods on the real API server, while databases and the API server fail."""

import asyncio
import json
import logging
import signal
import threading
import time
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from kubernetes_asyncio import client, config
from sqlalchemy import event

from gpu_spawner.kube import informer
from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.cluster import HUB_NAMESPACE
from gpu_spawner.store import LedgerError
from gpu_spawner.store.threads import THREAD_NAME
from gpu_spawner.usage import ledger as ledger_module
from gpu_spawner.usage import writer
from gpu_spawner.usage.ledger import Ledger
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import Holding, week_start
from tests.claims.test_controller import LOG, connected, controller_of, until
from tests.support.cluster import OTHER_NAMESPACE
from tests.support.nodes import GPU, a100, t4
from tests.support.records import record

SPARE = Path("fallback.sqlite")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, caplog, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(writer, "BRIEF_SECONDS", 60)  # so that a busy machine finishes the last write too
    caplog.set_level(logging.INFO)


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path / "ledger.sqlite"))
    store.write([])
    return store


@asynccontextmanager
async def running(cluster, store):
    async with connected(cluster) as apis:
        controller = controller_of(apis)
        ledger = Ledger(store, SPARE, controller, LOG)
        await until(lambda: controller.cluster.server_pods.is_live)
        yield ledger, controller
    await asyncio.wait(ledger._tasks)


def server(cluster, user, node="a100", groups=(), **spec):
    """Its claim is the user's name."""
    pod = objects.pod(f"jupyter-{user}", HUB_NAMESPACE, node, {GPU: 1}, **spec)
    pod["metadata"]["labels"] = {"component": "singleuser-server"}
    pod["metadata"]["annotations"] = {
        "hub.jupyter.org/username": user,
        "gpu-spawner/claim": user,
        "gpu-spawner/groups": json.dumps(groups),
    }
    cluster.add(pod)
    return path_of(pod)


def states(store):
    return {record.user: record.is_open for record in store.read()}


def in_fallback():
    try:
        return states(Store(str(SPARE), is_owner=False))
    except LedgerError:  # it has yet to be written
        return {}


def of(store, user):
    (found,) = (record for record in store.read() if record.user == user)
    return found


def test_a_record_runs_from_when_the_pod_gets_a_node_until_it_goes(cluster, store):
    async def check():
        cluster.add(t4(replicas=4))
        async with running(cluster, store) as (ledger, controller):
            never = server(cluster, "never", None, schedulerName="none")
            pod = server(cluster, "ada", None, ["ml"], schedulerName="none")
            await until(lambda: len(controller.claims) == 2)
            cluster.api.delete(never)
            created = cluster.api.get(pod)["metadata"]["creationTimestamp"]
            await until(lambda: objects.now() > created)
            assert await ledger.usage("user", 0, time.time()) == []

            bound = int(time.time())
            cluster.api.post(
                f"{pod}/binding", {"metadata": {"name": "jupyter-ada"}, "target": {"name": "t4"}}
            )
            await until(lambda: states(store) == {"ada": True})
            for seconds, utilization in ((10, 0.4), (5, 1), (1, 0)):
                ledger.add_activity("ada", seconds, utilization)
            ledger.add_activity("nobody", 1, 1)
            ledger.mark_idle("nobody", dry_run=False)
            ledger.mark_idle("ada", dry_run=False)
            deleted = time.time()
            cluster.api.delete(pod)
            await until(lambda: states(store) == {"ada": False} and not ledger.unwritten)

            record = of(store, "ada")
            assert bound <= record.started_at <= record.idle_stop_at <= deleted <= record.ended_at
            assert (record.groups, record.holding) == (("ml",), Holding("T4", "shared", None, 1, 0.25))
            assert (record.known_seconds, record.busy_seconds, record.idle_dry_run_at) == (16, 9, None)
            assert ledger.meters(time.time()).hours("ada").used == pytest.approx(record.hours(0, time.time()))
            (span,) = await ledger.read(lambda store: store.over_time(0, time.time(), 1))
            assert span.held == pytest.approx(record.hours(0, time.time()), abs=1e-5)

    asyncio.run(check())


def test_a_new_hub_continues_what_runs_and_ends_what_went_when_it_was_last_seen(cluster, url):
    async def check():
        store = Store(url)
        store.write([])
        cluster.add(a100())
        gone = server(cluster, "gone")
        server(cluster, "stays")
        async with running(cluster, store) as (ledger, _):
            await until(lambda: len(states(store)) == 2)
            ledger.add_activity("stays", 10, 0.1)
            ledger.mark_idle("stays", dry_run=True)
        before = {user: of(store, user) for user in ("gone", "stays")}
        cluster.api.delete(gone)
        cluster.api.patch("/api/v1/nodes/a100", {"metadata": {"labels": {"nvidia.com/gpu.replicas": "2"}}})
        late = server(cluster, "late")
        placed = (datetime.fromtimestamp(time.time() - 7200, UTC)).replace(microsecond=0)
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": placed.isoformat()}
        cluster.api.patch(f"{late}/status", {"status": {"conditions": [scheduled]}})
        async with running(cluster, store) as (ledger, _):
            ledger.add_activity("stays", 5, 0.4)
            await until(lambda: states(store) == {"gone": False, "stays": True, "late": True})
            await until(lambda: of(store, "late").holding.cards == 0.5)
        stays = of(store, "stays")
        assert of(store, "gone").ended_at == before["gone"].ended_at
        assert of(store, "late").started_at == placed.timestamp()
        assert (stays.known_seconds, stays.busy_seconds) == (15, 3)
        assert stays.idle_dry_run_at == before["stays"].idle_dry_run_at is not None
        assert (stays.started_at, stays.holding) == (before["stays"].started_at, before["stays"].holding)
        assert stays.ended_at > before["stays"].ended_at

    asyncio.run(check())


def test_gpus_that_are_seen_after_their_pod_still_tell_the_fraction(cluster, store):
    async def check():
        cluster.add(objects.node("t4"))
        async with running(cluster, store) as (_, controller):
            await until(lambda: bool(controller.cluster.nodes))
            server(cluster, "ada", "t4")
            await until(lambda: states(store) == {"ada": True})
            assert of(store, "ada").holding == Holding("unknown", "exclusive", None, 1, 1)
            ready = t4(replicas=4)
            cluster.api.patch("/api/v1/nodes/t4", {"metadata": ready["metadata"]})
            cluster.api.patch("/api/v1/nodes/t4/status", {"status": ready["status"]})
            await until(lambda: of(store, "ada").holding == Holding("T4", "shared", None, 1, 0.25))

    asyncio.run(check())


def test_an_outage_of_the_api_server_closes_nothing(cluster, store, monkeypatch):
    monkeypatch.setattr(informer, "WATCH_SECONDS", 1)
    monkeypatch.setattr(informer, "GRACE_SECONDS", 1)
    api_server = cluster.sandbox.control_plane.api_server

    async def check():
        cluster.add(a100())
        server(cluster, "ada")
        try:
            async with running(cluster, store) as (ledger, controller):
                await until(lambda: states(store) == {"ada": True})
                api_server.signal(signal.SIGSTOP)
                await until(lambda: not controller.cluster.server_pods.is_live)
            assert states(store) == {"ada": True}
            async with connected(cluster) as apis:  # nor does a hub that starts during one
                ledger = Ledger(store, SPARE, controller_of(apis), LOG)
                await until(lambda: ledger.has_read)
                await ledger.usage("user", 0, time.time())
                assert states(store) == {"ada": True}
                assert ledger.meters(time.time()).hours("ada").used > 0
                back = time.time()
                api_server.signal(signal.SIGCONT)
                await until(lambda: ledger._recorder.current()[0].ended_at > back)
                assert not ledger.unwritten
                assert states(store) == {"ada": True}
        finally:
            api_server.signal(signal.SIGCONT)

    asyncio.run(check())


def test_a_namespace_that_the_hub_may_no_longer_read_does_not_stop_the_counting(cluster, caplog):
    async def check():
        async with await config.new_client_from_config(str(kubeconfig)) as api:
            controller = controller_of(lambda name: getattr(client, name)(api))
            controller.cluster.server_pods.expect(OTHER_NAMESPACE, "jupyter-bob", "bob")
            await until(
                lambda: controller.cluster.server_pods.is_live and controller.cluster.server_pods.has_listed
            )
            assert [(claim.user, claim.gpus) for claim in controller.claims.values()] == [("ada", 1)]
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    kubeconfig = cluster.sandbox.hub_account("own-namespace-only", [])
    server(cluster, "ada")
    asyncio.run(check())
    assert f"lacks the permission to list and watch users' pods in {OTHER_NAMESPACE}" in caplog.text


@pytest.mark.parametrize("loss", ["deleted", "replaced"])
def test_a_ledger_that_is_lost_under_a_running_hub_is_reported_and_gets_the_week_back(
    cluster, store, caplog, loss
):
    async def check():
        cluster.add(a100())
        week = week_start(time.time())
        earlier = replace(record("earlier", 0, 0), started_at=week - 5, ended_at=week + 1)
        store.write([earlier])
        server(cluster, "stays")
        async with running(cluster, store) as (ledger, _):
            await until(lambda: len(states(store)) == 2)
            await ledger.usage("user", 0, time.time())
            assert ledger.lost_at is None
            lose()
            pod = server(cluster, "brief")
            await until(lambda: ledger.lost_at)
            cluster.api.delete(pod)
            await until(lambda: states(store) == {"earlier": False, "stays": True, "brief": False})
            assert ledger.meters(time.time()).hours("earlier").used == earlier.hours(week, time.time()) > 0
        assert of(store, "earlier") == earlier

    path, backup = Path(store.name), Path("backup")
    backup.write_bytes(path.read_bytes())
    lose = path.unlink if loss == "deleted" else lambda: backup.replace(path)
    asyncio.run(check())
    assert caplog.text.count("has been deleted or replaced") == 1


async def come_and_go(cluster, ledger, groups=()):
    pod = server(cluster, "brief", groups=groups)
    await until(lambda: ledger.meters(time.time()).hours("brief").used > 0 and not ledger.is_writing)
    cluster.api.delete(pod)
    await until(lambda: ledger.unwritten == 1)
    assert ledger.meters(time.time()).hours("brief").used > 0


async def catches_up(ledger, store, caplog):
    await until(lambda: ledger.is_writing and not ledger.unwritten and not SPARE.exists())
    assert states(store) == {"brief": False}
    assert caplog.text.count("cannot write its ledger") == caplog.text.count("writes its ledger again") == 1


def test_a_full_disk_loses_nothing_and_reports_go_on(cluster, store, caplog):
    def no_room(connection, _):
        if is_full:
            connection.execute("PRAGMA max_page_count = 1")

    async def check():
        nonlocal is_full
        cluster.add(a100())
        async with running(cluster, store) as (ledger, _):
            await come_and_go(cluster, ledger, [f"group-{number}" for number in range(1000)])
            assert await ledger.usage("user", 0, time.time()) == []
            is_full = False
            await catches_up(ledger, store, caplog)

    is_full = True
    event.listen(store._engine, "connect", no_room)
    asyncio.run(check())
    assert "database or disk is full" in caplog.text


def test_a_database_that_is_down_from_the_start_is_written_later(cluster, postgres, caplog):
    async def check():
        cluster.add(a100())
        store = Store(postgres.new_database())
        postgres.stop()
        async with running(cluster, store) as (ledger, _):
            try:
                await ledger.first_read()
                await come_and_go(cluster, ledger)
                assert not ledger.has_read
                with pytest.raises(LedgerError, match="cannot be used"):
                    await ledger.usage("user", 0, time.time())
            finally:
                postgres.start()
            await catches_up(ledger, store, caplog)

    asyncio.run(check())
    assert postgres.password not in caplog.text


def test_hubs_that_exit_while_the_database_is_down_lose_and_double_nothing(cluster, postgres, monkeypatch):
    async def check():
        cluster.add(a100())
        store = Store(postgres.new_database())
        store.write([])
        server(cluster, "stays")
        gone = server(cluster, "gone")
        with ExitStack() as outage:
            async with running(cluster, store) as (ledger, _):
                await until(lambda: len(states(store)) == 2)
                ledger.add_activity("stays", 10, 1)
                ledger.mark_idle("stays", dry_run=True)
                await until(lambda: of(store, "stays").known_seconds == 10)
                outage.enter_context(postgres.stopped())
                ledger.add_activity("stays", 5, 0)
                await come_and_go(cluster, ledger)
            with monkeypatch.context() as only_at_exit:
                only_at_exit.setattr(writer, "RETRY_SECONDS", 600)
                async with running(cluster, store) as (ledger, _):
                    deleted = time.time()
                    cluster.api.delete(gone)
                    await until(lambda: ledger.unwritten == 1)
        async with running(cluster, store) as (ledger, _):
            ledger.add_activity("stays", 1, 1)
            await until(lambda: not SPARE.exists())
            ended = of(store, "brief").hours(0, time.time())
            assert ledger.meters(time.time()).hours("brief").used == pytest.approx(ended)
        assert states(store) == {"stays": True, "gone": False, "brief": False}
        assert of(store, "gone").ended_at >= deleted
        assert (of(store, "stays").known_seconds, of(store, "stays").busy_seconds) == (16, 11)

    asyncio.run(check())


def test_a_damaged_spare_file_is_reported_and_left_alone(cluster, store, caplog):
    async def check():
        server(cluster, "ada")
        async with running(cluster, store):
            await until(lambda: states(store) == {"ada": True})

    SPARE.write_text("This is no database.")
    asyncio.run(check())
    assert "cannot read the records that an earlier hub left" in caplog.text
    assert SPARE.read_text() == "This is no database."


def test_a_database_that_hangs_holds_up_only_a_few_threads(cluster, postgres, caplog, monkeypatch):
    async def check():
        cluster.add(a100())
        store = Store(f"{postgres.new_database()}?connect_timeout=0")
        async with running(cluster, store) as (ledger, _):
            await until(lambda: ledger.has_read)
            await ledger.usage("user", 0, time.time())
            with postgres.frozen(), monkeypatch.context() as impatient:
                impatient.setattr(writer, "HUNG_SECONDS", 0.2)
                impatient.setattr(ledger_module, "READ_SECONDS", 0.2)
                await come_and_go(cluster, ledger)
                reports = (ledger.usage("user", 0, time.time()) for _ in range(20))
                for outcome in await asyncio.gather(*reports, return_exceptions=True):
                    assert "does not answer" in str(outcome)
                await until(lambda: in_fallback() == {"brief": False})
                await until(lambda: [each.name for each in threading.enumerate()].count(THREAD_NAME) == 3)
            await catches_up(ledger, store, caplog)
            assert len(await ledger.usage("user", 0, time.time())) == 1

    asyncio.run(check())
