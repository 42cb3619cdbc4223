"""`gpu-spawner run` on a hub that has no named servers, and that waits for spawns."""

import pytest

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.nodes import t4
from tests.support.pods import env
from tests.support.runs import JUPYTER, Client

BASE_URL = "/site/"
CONFIG = f"""
{JUPYTER}
c.JupyterHub.allow_named_servers = False
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 2}}
import pathlib, time
from gpu_spawner.claims import store
if pathlib.Path("slow").exists():
    store.read_line = lambda *given, read=store.read_line: time.sleep(3) or read(*given)
gpu_spawner.configure(c)
"""


@pytest.fixture
def client(hub, cluster, tmp_path):
    cluster.add(t4(), node("cpu"))
    hub.expect_free({"T4": 1})
    yield (client := Client(hub, tmp_path))
    client.close()


def test_a_run_borrows_the_stopped_default_server_and_leaves_it_as_it_was(client, hub):
    user, options = client.user, {"gpu_count": 0, "colour": "red"}
    pod = user.start(options)
    (precious := client.homes[0] / "thesis").write_text("mine")
    assert "failed (unavailable): This hub has no named servers" in client("run", "true", status=125).err
    assert "refused (unavailable): This hub has no" in client("run", "--dry-run", status=125).err
    assert user.pod["metadata"]["uid"] == pod["metadata"]["uid"]
    refusal = user.change({"gpu_model": "h100"})
    assert (refusal.status_code, refusal.json()["reason"]) == (400, "impossible")

    # As from a terminal in JupyterLab, whose address of the hub does not lead to servers.
    client.address = []
    client.environment |= {key: env(pod)[key] for key in ("JUPYTERHUB_API_URL", "JUPYTERHUB_SERVICE_PREFIX")}
    user.stop()
    assert "no-such-command: No such file" in client("run", "no-such-command", status=127).err
    client.expect_nothing_left()
    assert client.servers[""]["user_options"] == options
    assert (precious.read_text(), list(client.homes[0].glob("gpu-run-*"))) == ("mine", [])


def test_a_server_that_is_stopped_under_a_run_fails_it_with_the_cause(client, hub):
    run = client.begin("run", "sh", "-c", "echo begun; sleep 1000").hear("begun")
    hub.api("DELETE", f"/users/{client.user.name}/server", hub.user("admin").token)
    assert "failed (admin): The run's server was stopped by an admin on" in run.finish(125).err
    client.expect_nothing_left()


def test_the_end_of_a_run_spares_a_later_start_of_its_server(client, hub, cluster):
    cluster.hold("t4", {"nvidia.com/gpu": 1})
    hub.expect_free({"T4": 0})
    assert client.api("PUT", "/0123abcd", json={"options": {"gpu_model": "h100"}}).status_code == 202
    eventually(lambda: [run["reason"] for run in client.runs] == ["impossible"])
    refusal = hub.api("POST", f"/users/{client.user.name}/server", json={"gpu_model": "t4"})
    assert (refusal.status_code, refusal.json()["reason"]) == (409, "taken")

    client.user.wait(1)
    assert client.api("DELETE", "/0123abcd").status_code == 204
    assert (client.runs, client.servers[""]["pending"]) == ([], "spawn")


@pytest.mark.any_hub
def test_a_waiting_run_keeps_its_place_though_the_next_hub_is_slow_to_read_the_line(client, hub):
    (holder := hub.user()).start({"gpu_count": 1})
    run = client.begin("run", "echo", "done").hear("number 1 in line")
    eventually(lambda: hub.stored_line() == [client.user.name])
    (hub.hub.folder / "slow").touch()
    hub.restart()
    run.hear("The hub has restarted")
    holder.stop()
    assert run.finish().out == b"done\n"
