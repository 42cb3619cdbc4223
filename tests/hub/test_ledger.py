import signal
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.processes import LOOPBACK
from gpu_spawner.usage.queries import Store
from tests.support.cluster import eventually
from tests.support.hub import ADMIN_TOKEN, running_hub
from tests.support.nodes import GPU, t4, v100
from tests.support.records import record, used_this_week

BASE_URL = "/jupyter/"
CONFIG = f"""
pathlib.Path("data").mkdir(exist_ok=True)
c.JupyterHub.db_url = "sqlite:///data/hub.sqlite"
own = {{"extra_resource_limits": {{"{GPU}": 1}}}}
c.KubeSpawner.profile_list = [
    {{"display_name": "Plain", "slug": "plain"}},
    {{"display_name": "Own", "slug": "own", "kubespawner_override": own}},
]
c.JupyterHub.services.append({{"name": "scopeless", "api_token": "scopeless-token"}})
c.JupyterHub.load_groups = {{"class": {{"users": ["pupil"]}}}}
scopes = ["read:servers!group=class", "read:servers!user=other", "read:servers!server=third/"]
c.JupyterHub.load_roles.append({{"name": "teacher", "users": ["teacher"], "scopes": scopes}})
c.GPUSpawner.gpu_config = {{"limits": [{{"groups": "budget", "gpu_hours_per_week": 10}}]}}
gpu_spawner.configure(c)
"""


@pytest.fixture
def store(hub):
    eventually(lambda: hub.api("GET", "/gpu/usage").ok)
    return Store(str(hub.hub.folder / "data" / "gpu-spawner.sqlite"), is_owner=False)


def usage(hub, token=ADMIN_TOKEN, **query):
    response = hub.api("GET", "/gpu/usage", token, params=query)
    assert response.status_code == 200, response.text
    return response.json()["usage"]


def test_scopes_decide_whose_usage_is_seen(hub, store):
    names = ("pupil", "other", "third", "teacher", "=deleted")
    store.write([record(name, 0, 1, groups=["old"]) for name in names])

    def seen(token):
        return sorted(row["user"] for row in usage(hub, token, until="2026-03-03"))

    admin = hub.user("admin")
    narrowed = hub.api("POST", "/users/admin/tokens", json={"scopes": ["read:servers!user=third"]}).json()
    assert seen(ADMIN_TOKEN) == seen(admin.token) == sorted(names)
    assert seen(narrowed["token"]) == ["third"]
    assert seen(hub.user("teacher").token) == ["other", "pupil", "teacher"]
    assert seen(pupil := hub.user("pupil").token) == ["pupil"]
    assert [(row["group"], row["gpu_hours"]) for row in usage(hub, pupil, by="group")] == [("old", 2)]
    assert [row["gpu_hours"] for row in usage(hub, pupil, by="model", since="2026-03-02T00:15Z")] == [1.5]
    for token in (None, "wrong", "scopeless-token"):
        assert hub.api("GET", "/gpu/usage", token).status_code == 403
    for key in ("by", "format", "since", "until"):
        answer = hub.api("GET", "/gpu/usage", params={key: "%s"})
        assert (answer.status_code, answer.json()["message"].split()[0]) == (400, key)

    sheet = hub.api("GET", "/gpu/usage", params={"format": "csv", "until": "2026-03-03"})
    assert sheet.headers["Content-Type"] == "text/csv; charset=utf-8"
    assert sheet.text.splitlines()[:2] == [
        "user,model,mode,gpu_hours,busy_gpu_hours,known_gpu_hours,servers,idle_stops,idle_dry_runs,cost",
        "'=deleted,A100,exclusive,2,,0,1,0,0,",
    ]
    for address, token, expected in (
        (f"{hub.url}/home", ADMIN_TOKEN, sheet.text.replace("\r", "")),
        (hub.url.removesuffix("hub"), "wrong", "answers 403"),
    ):
        arguments = ["usage", "--hub", address, "--csv", "--until", "2026-03-03"]
        assert expected in CliRunner().invoke(main, arguments, env={"JUPYTERHUB_API_TOKEN": token}).output


def test_records_and_the_weeks_hours_survive_kill_9_and_a_deleted_ledger(hub, cluster, store):
    cluster.add(v100(), t4(replicas=4))
    hub.catch_up()
    stays, goes, spent = (hub.user(groups=["budget"]) for _ in range(3))
    environment = stays.start({"gpu_model": "t4"})["spec"]["containers"][0]["env"]
    pod = goes.start({"profile": "own"})

    def records():
        return [each for each in store.read() if each.user in (stays.name, goes.name)]

    eventually(lambda: len(records()) == 2)
    (row,) = usage(hub, stays.token)
    assert (row["model"], row["mode"], row["busy_gpu_hours"]) == ("T4", "shared", None)
    eventually(lambda: usage(hub, stays.token)[0]["gpu_hours"] > row["gpu_hours"])
    inside = {each["name"]: each.get("value") for each in environment if "JUPYTERHUB_API" in each["name"]}
    _, own = CliRunner().invoke(main, ["usage"], env=inside).output.splitlines()
    assert own.split()[:4] == [stays.name, "T4", "shared", "1"]
    hub.hub.process.signal(signal.SIGKILL)
    hub.hub.process.popen.wait()

    before = {each.user: each for each in records()}
    cluster.api.delete(path_of({**pod, "apiVersion": "v1", "kind": "Pod"}))
    store.write([*before.values(), used_this_week(spent.name, 10), used_this_week(goes.name, 7.5)])
    hub.hub.start(BASE_URL)
    for options in ({"gpu_count": 1}, {"profile": "own"}):
        assert "You have used all of your 10 GPU-hours for this week." in spent.refusal(options)
    assert "You have used all of your 10" in spent.log_in().form()
    assert "You have 2.4 of your 10 GPU-hours left this week." in goes.log_in().form()

    eventually(lambda: [each.user for each in store.read(only_open=True)] == [stays.name])
    stays.stop()
    eventually(lambda: not store.read(only_open=True))
    _, *after = records()
    assert len(after) == 2
    after = {each.user: each for each in after}
    assert after[goes.name] == replace(before[goes.name], is_open=False)
    assert after[stays.name].ended_at > before[stays.name].ended_at
    assert (after[stays.name].groups, after[stays.name].holding.cards) == (("budget",), 0.25)

    Path(store.name).unlink()
    eventually(lambda: len(usage(hub, spent.token)) == 1)
    assert "You have used all of your 10" in spent.refusal({"gpu_count": 1})
    assert f"ledger at {store.name} has been deleted or replaced" in hub.log
    page = hub.user("admin").log_in().session.get(f"{hub.url}/gpu/admin")
    assert "The ledger was deleted or replaced" in page.text


def test_without_the_routes_it_records_and_a_database_that_hangs_stops_neither_a_spawn_nor_the_exit(
    sandbox, cluster
):
    cluster.add(v100())
    config = """
from gpu_spawner.usage import writer
writer.BRIEF_SECONDS = 40  # so that a busy machine finishes the spare file
c.JupyterHub.spawner_class = "gpu_spawner.GPUSpawner"
c.GPUSpawner.gpu_config = {"ledger_url": "postgresql://%s:%s/hub?connect_timeout=0"}
"""
    with (
        socket.create_server((LOOPBACK, 0)) as silent,
        running_hub(sandbox, config % silent.getsockname()) as hub,
    ):
        user = hub.user()
        user.start({"gpu_count": 2})
        silent.settimeout(60)
        with silent.accept()[0]:
            hub.hub.process.signal(signal.SIGTERM)
            assert hub.hub.process.popen.wait(60) == 0
        spare = hub.hub.folder / "gpu-spawner-unwritten.sqlite"
        assert [each.user for each in Store(str(spare), is_owner=False).read()] == [user.name]

        with (hub.hub.folder / "jupyterhub_config.py").open("a") as file:
            file.write("c.GPUSpawner.gpu_config = {}\n")
        hub.hub.start()
        path = hub.hub.folder / "gpu-spawner.sqlite"
        eventually(lambda: path.exists() and path.stat().st_size > 0)
        store = Store(str(path), is_owner=False)
        eventually(lambda: [each.holding.cards for each in store.read(only_open=True)] == [2])
        user.stop()
        eventually(lambda: [each.is_open for each in store.read()] == [False])
        eventually(lambda: not spare.exists())
