"""The demo's booking, and an admin's own configuration and nodes. test_install.py runs it as it comes."""

import json
import re
import signal
import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest
import yaml

from gpu_spawner.admin.series import parse_series
from gpu_spawner.cluster.dumps import objects_in, read_snapshot
from gpu_spawner.config.schema import GpuConfig, parse_config
from gpu_spawner.sandbox import dra
from gpu_spawner.sandbox.copies import copy_of
from gpu_spawner.sandbox.demo import class_booking
from gpu_spawner.sandbox.objects import node, pod
from gpu_spawner.sandbox.own_config import for_demo
from tests.support.cluster import eventually
from tests.support.hub import User
from tests.support.nodes import GPU, a100, t4


def job(name, node_name, limits, **spec):
    manifest = pod(name, "training", node_name, limits, **spec)
    manifest["spec"]["containers"][0]["command"] = ["touch", "was-run"]
    return manifest


@pytest.mark.parametrize("moment", ["2027-03-17T10:00:00Z", "2027-03-28T23:54:59Z", "2028-12-31T23:59:59Z"])
def test_the_class_begins_soon_whenever_the_demo_does(moment):
    now = datetime.fromisoformat(moment).timestamp()
    (start, end), *later = parse_series(class_booking(now)).to_booking().times
    assert (300 < start - now <= 600, end - start, len(later)) == (True, 3 * 3600, 12)


def test_a_copy_has_the_same_room_and_no_command():
    cordoned = t4()
    cordoned["spec"]["unschedulable"] = True
    saved = [
        *(a100(), cordoned, node("dra"), dra.resource_slice("dra", dra.device("NVIDIA L4", 23034))),
        job("train", "a100", {GPU: 3, "cpu": "1500m"}, priorityClassName="low", priority=-5),
        *(job(f"agent-{n}", "a100", {"cpu": 1, "memory": "1Gi"}) for n in range(3)),
        job("elsewhere", "not-saved", {GPU: 1}),
    ]
    before = read_snapshot(objects_in(saved), GpuConfig())
    copied = copy_of(list(objects_in(saved)), before.priorities)
    assert read_snapshot(objects_in(copied), GpuConfig()).nodes == before.nodes
    assert "command" not in json.dumps(copied)
    assert {
        each["metadata"]["name"]: each["spec"]["containers"][0]["resources"]["limits"]
        for each in copied
        if each["kind"] == "Pod"
    } == {
        "training.train": {GPU: "3", "cpu": "1500m"},
        "others.a100": {"cpu": "3000m", "memory": str(3 * 2**30)},
    }
    assert [each["value"] for each in copied if each["kind"] == "PriorityClass"] == [-5]


def test_the_demo_never_gets_the_real_ledger_however_its_key_is_spelt():
    kept, left_out = for_demo(
        {
            " Ledger_URL": "postgresql://db/hub",
            "Pod": {"Scheduler": {"kind": "kueue", "queue": "q"}, "override": {"image": "i", "cmd": ["x"]}},
            "models": {"T4": None, 3070: {"Override": {"volumes": []}}},
        }
    )
    assert left_out == ["ledger_url", "pod.scheduler", "pod.override.cmd", "models.3070.override.volumes"]
    assert parse_config(kept) == parse_config(
        {"pod": {"override": {"image": "i"}}, "models": {"T4": {}, 3070: {}}}
    )


@pytest.mark.any_hub
def test_an_admin_tries_their_values_on_their_nodes_and_edits_them(tmp_path, tmp_path_factory, sandbox):
    def write(most):
        limits = [
            {"max_gpus": 0},
            {"groups": "Vision Lab", "max_gpus": most},
            {"users": "admin", "max_gpus": 1},
        ]
        config = {"ledger_url": str(tmp_path / "real.sqlite"), "limits": limits}
        (tmp_path / "gpus.yaml").write_text(yaml.safe_dump({"config": config}))

    write(2)
    (tmp_path / "nodes.json").write_text(json.dumps([a100(), job("train", "a100", {GPU: 1})]))
    command = [sys.executable, "-m", "gpu_spawner", "demo", "--config", "gpus.yaml", "--from", "nodes.json"]
    said = tmp_path_factory.mktemp("demo") / "stderr"
    with (
        said.open("w") as stderr,
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            hub = SimpleNamespace(url=f"{process.stdout.readline().strip()}/hub")
            member = User(hub, "vision-lab").log_in()
            eventually(lambda: "3 of 4 free" in member.form())
            assert "is 2 GPUs at a time" in member.form()
            write(3)
            eventually(lambda: "is 3 GPUs at a time" in member.form())

            pasted = re.search(r"  source .*\n.*", said.read_text())[0]
            run = subprocess.run(["bash", "-c", pasted], cwd=tmp_path, capture_output=True, text=True)
            assert run.returncode == 1, run.stderr
            assert "Simulated: 1 A100-SXM4-40GB. Nothing can compute on a simulated GPU." in run.stdout
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert sorted(each.name for each in tmp_path.iterdir()) == ["gpus.yaml", "nodes.json"]
