"""`gpu-spawner run` and `runs` on a hub with named servers, and the verdict's route."""

import hashlib
import json
import signal
import sys
from random import Random

import pytest

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4
from tests.support.runs import JUPYTER, Client, breaking_relay

CONFIG = f"""
{JUPYTER}
from gpu_spawner.hub import runs
runs.SILENCE_SECONDS = runs.DETACHED_SILENCE_SECONDS = 6
c.JupyterHub.named_server_limit_per_user = 1
c.KubeSpawner.storage_pvc_ensure = True
c.KubeSpawner.storage_capacity = "1Gi"
c.KubeSpawner.profile_list = [
    {{"display_name": "plain", "default": True}},
    {{"display_name": "kept", "kubespawner_override": on_volume(HOMES)}},
    {{"display_name": "own", "kubespawner_override": {{"extra_resource_limits": {{"{GPU}": 2}}}}}},
    {{"display_name": "shared", "kubespawner_override": {{"pvc_name": "everyones"}}}},
]
c.GPUSpawner.gpu_config = {{"limits": [{{"groups": "small", "max_gpus": 1}}]}}
gpu_spawner.configure(c)
"""
UNTIL_GO = ["sh", "-c", 'echo begun; until [ -e "$0" ]; do sleep 0.1; done; echo ended']
FIFTY_MB = "import random, sys; sys.stdout.buffer.write(random.Random(1).randbytes(50_000_000))"


@pytest.fixture
def client(hub, cluster, tmp_path):
    cluster.add(t4(), node("cpu"))
    hub.expect_free({"T4": 1})
    yield (client := Client(hub, tmp_path))
    client.close()


@pytest.mark.any_hub
def test_a_pass_has_its_files_arguments_and_50_mb_of_output_whole_though_connections_break(client):
    (client.folder / "data").write_bytes(data := hashlib.shake_128().digest(2_000_000))
    (client.folder / "job.sh").write_text(
        f"#!/bin/sh\nprintf '<%s>' \"$@\" >&2; cp data out/copy\n"
        f"{sys.executable} -c '{FIFTY_MB}'\n"
        "sleep 1000 &\n"
    )
    (client.folder / "job.sh").chmod(0o755)
    arguments = ["a b", "", "$HOME", "*", "'\"\\", "--model", "é\nx"]
    with breaking_relay(client.hub, after_sent=1_500_000, after_received=20_000_000) as (url, breaks):
        client.address = ["--hub", url]
        run = client("run", "--model", "t4", "--output", "out/", "--", "./job.sh", *arguments)
    assert sorted(breaks) == ["received", "sent"]
    assert "".join(f"<{each}>" for each in arguments) in run.err
    assert hashlib.sha256(run.out).digest() == hashlib.sha256(Random(1).randbytes(50_000_000)).digest()
    assert (client.folder / "out" / "copy").read_bytes() == data
    client.expect_nothing_left()
    assert [list(home.glob("gpu-run-*")) for home in client.homes] == [[]]


@pytest.mark.any_hub
def test_a_notebook_that_fails_comes_back_as_far_as_it_got(client):
    sources = ["print('half' + 'way')", "1 / 0", "print('never')"]
    stale = {"outputs": [{"output_type": "stream", "name": "stdout", "text": "old"}], "execution_count": 1}
    cells = [{"cell_type": "code", "metadata": {}, "source": each, **stale} for each in sources]
    kernel = {"kernelspec": {"name": "my-laptop", "display_name": "Mine", "language": "python"}}
    text = json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": kernel, "cells": cells})
    (client.folder / "train.ipynb").write_text(text)
    run = client.begin("run", "--output", "model.pt", "train.ipynb")
    assert run.process.wait(240) == 1
    assert run.out == b"halfway\n"
    assert "ZeroDivisionError" in run.err
    assert "eavesdropping" not in run.err
    assert "The run has made no model.pt." in run.err
    executed = json.loads((client.folder / "train.executed.ipynb").read_text())
    kinds = [[output["output_type"] for output in cell["outputs"]] for cell in executed["cells"]]
    assert kinds == [["stream"], ["error"], []]
    assert (client.folder / "train.ipynb").read_text() == text
    client.expect_nothing_left()


def test_a_run_outlasts_restarts_of_the_hub_which_cleans_up_after_killed_clients(client, hub, tmp_path):
    running, waiting = Client(hub, tmp_path), Client(hub, tmp_path)
    killed = [running.begin("run", *UNTIL_GO, tmp_path / "never").hear("begun")]
    killed.append(waiting.begin("run", "true").hear("number 1 in line for 1 T4 GPU"))
    run = client.begin("run", *UNTIL_GO, tmp_path / "go").hear("number 2 in line")
    eventually(lambda: len(hub.stored_line()) == 2)
    assert len(running.volumes) == 1
    for each in killed:
        each.process.kill()
    hub.restart()
    run.hear("The hub has restarted")
    running.expect_nothing_left()
    waiting.expect_nothing_left(records=0)

    run.hear("begun")
    hub.restart()
    (tmp_path / "go").touch()
    assert run.finish().out == b"begun\nended\n"
    client.expect_nothing_left()


def test_ctrl_c_leaves_the_line_and_stops_a_running_server(client, hub, tmp_path):
    run = client.begin("run", "--profile", "shared", *UNTIL_GO, tmp_path / "go").hear("begun")
    waiting = (other := Client(hub, tmp_path)).begin("run", "true").hear("number 1 in line")
    assert [each["state"] for each in json.loads(other("runs", "--json").out)["runs"]] == ["waiting"]
    refused = Client(hub, tmp_path)("run", "--no-wait", "true", status=125)
    assert "failed (taken): The T4 GPUs are in use" in refused.err
    waiting.process.terminate()
    waiting.finish(143)
    assert other.runs == []
    other.expect_nothing_left(records=0)

    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert (client.runs, client.volumes) == ([], ["everyones"])  # It is not the run's own to delete.
    hub.cluster.api.delete("/api/v1/namespaces/jupyterhub/persistentvolumeclaims/everyones")
    client.expect_nothing_left()


def test_a_detached_run_stops_itself_and_is_fetched_without_a_gpu(client, hub, tmp_path):
    for how in ([], ["--dry-run"]):
        assert "would be lost" in client("run", *how, "--detach", "true", status=125).err
    script = f"{UNTIL_GO[2]}; echo weights > model; exit 3"
    arguments = "--detach", "--profile", "kept", "sh", "-c", script, tmp_path / "go"
    run_id = client("run", *arguments).out.decode().strip()
    eventually(lambda: client("runs", "logs", run_id).out == b"begun\n")
    assert "has not ended" in client("runs", "fetch", run_id, status=125).err
    assert "refused (limit): A run needs a named server" in client("run", "--dry-run", status=125).err
    home = client.user.log_in().session.get(f"{hub.url}/home").text
    assert ("and stops when that ends" in home, "Change GPU" in home) == (True, False)
    change = hub.api("POST", "/gpu/change", params=client.server_of_run, json={"gpu_count": 0})
    assert (change.status_code, "a change of GPU would end" in change.text) == (409, True)

    (tmp_path / "go").touch()
    hub.expect_free({"T4": 1})
    assert client("runs").out.decode().splitlines()[1].split()[3:7] == ["ended", "exit", "3", "sh"]
    assert "had no --output, but has written to model." in client("runs", "fetch", run_id, status=3).err
    (client.folder / "model").write_text("mine")
    fetched = client("runs", "fetch", run_id, "--output", "model", status=3)
    assert fetched.out == b"begun\nended\n"
    assert "model has changed here" in fetched.err
    results = {each.name: each.read_text() for each in client.folder.iterdir()}
    assert results == {"model": "mine", f"model.run-{run_id}": "weights\n"}
    client.expect_nothing_left(records=1)


@pytest.mark.any_hub
def test_a_run_that_is_cut_short_fails_with_the_cause_and_still_brings_back_its_results(client, hub):
    script = "echo half > model; echo begun; sleep 1000"
    run = client.begin("run", "--profile", "kept", "--output", "model", "sh", "-c", script).hear("begun")
    hub.api("POST", "/gpu/release", params=client.server_of_run)
    assert "failed (released): The run's server was stopped on" in run.finish(125).err.splitlines()[-1]
    assert (run.out, (client.folder / "model").read_text()) == (b"begun\n", "half\n")
    client.expect_nothing_left()


@pytest.mark.any_hub
def test_results_that_cannot_be_written_here_are_kept_for_a_fetch(client, tmp_path):
    script = f"{UNTIL_GO[2]}; echo weights > out/model"
    run = client.begin("run", "--profile", "kept", "--output", "out/", "sh", "-c", script, tmp_path / "go")
    run.hear("begun")
    (client.folder / "out").write_text("in the way")
    (tmp_path / "go").touch()
    run.finish(125)
    [kept] = client.runs
    assert (kept["server_state"], f"fetch {kept['id']}" in run.err) == ("stopped", True)
    (client.folder / "out").unlink()
    client("runs", "fetch", kept["id"])
    assert (client.folder / "out" / "model").read_text() == "weights\n"
    client.expect_nothing_left()


def test_a_token_that_lacks_a_scope_is_told_which_and_where_to_make_one(client, hub):
    token = hub.api("POST", f"/users/{client.user.name}/tokens", json={"scopes": ["servers!user"]}).json()
    client.environment["JUPYTERHUB_API_TOKEN"] = token["token"]
    said = client("run", "true", status=125).err
    assert "lacks the scope access:servers!user." in said
    assert f"{hub.url}/token" in said


def test_the_verdict_is_that_of_a_spawn_and_claims_nothing(client, hub, cluster):
    cluster.add(a100(cards=2))
    cluster.hold("t4", {GPU: 1})
    hub.expect_free({"T4": 0, "A100-SXM4-40GB": 2})
    user = hub.user(groups=["small"])
    token = user.token

    def verdict(options, token=token, **query):
        return hub.api("POST", "/gpu/verdict", token, json=options, params=query).json()

    admitted = {
        "The server would get 1 A100-SXM4-40GB GPU.": {"gpu_model": "a100"},
        "The server would start without a GPU.": {},
        "The server would be number 1 in line for 1 T4 GPU.": {"gpu_model": "t4", "gpu_wait": True},
    }
    for message, options in admitted.items():
        place = 1 if "gpu_wait" in options else None
        expected = {"admitted": True, "reason": None, "message": message, "place": place}
        assert verdict(options, server="new") == expected
    assert "would get 2" in verdict({"profile": "own"}, client.user.token)["message"]
    assert verdict({"profile": "none"})["reason"] == "malformed"
    assert verdict({}, user=client.user.name) | {"message": ""} == {
        "status": 403,
        "reason": "forbidden",
        "message": "",
    }
    assert hub.api("GET", f"/users/{user.name}?include_stopped_servers").json()["servers"].keys() <= {""}
    assert hub.stored_line() == []
    hub.expect_free({"T4": 0, "A100-SXM4-40GB": 2})

    refused = [
        ("taken", {"gpu_model": "t4"}),
        ("impossible", {"gpu_model": "h100"}),
        ("malformed", {"gpu_modle": "t4"}),
        ("limit", {"gpu_count": 2}),
        ("limit", {"profile": "own"}),
    ]
    for reason, options in refused:
        judged = verdict(options)
        event = eventually(lambda options=options: user.ask(options) is None and user.hear("Spawn failed"))
        assert (judged["admitted"], judged["reason"], event["reason"]) == (False, reason, reason)
        assert judged["message"] in event["message"]

    dry = client("run", "--dry-run", "--json", "--no-wait", "--model", "t4", status=125)
    assert json.loads(dry.out)["reason"] == "taken"
