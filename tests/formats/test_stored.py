"""What the first release left in databases and on pods, as docs/formats.md describes it.

The files in v1/ never change. A later format gets a folder of its own, and these must still be read.
"""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from kubernetes_asyncio.config import kube_config
from markupsafe import Markup

from gpu_spawner import GPUSpawner
from gpu_spawner.admission.placement import place_on_gpu
from gpu_spawner.admission.request import Request, Terms, parse_request
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.cluster.servers import LEASE, read_server
from gpu_spawner.hub.run_state import runs_in
from gpu_spawner.idle.rules import Report
from gpu_spawner.nvml.granted import read_grant
from gpu_spawner.store.location import make_engine
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import Holding, holding_of
from tests.support.nodes import a100, dra_node
from tests.support.pods import env
from tests.support.records import SHARED_T4, at, record
from tests.support.world import World

V1 = Path(__file__).with_name("v1")
V2 = V1.with_name("v2")
PODS = yaml.safe_load((V1 / "pods.yaml").read_text())
NODES = [a100(), a100("divided", 1, slices={"2g.10gb": 3}), *dra_node()]


def server_with(annotation, text):
    metadata = PODS["slice"]["metadata"]
    annotations = {**metadata["annotations"], annotation: text}
    return read_server({**PODS["slice"], "metadata": {**metadata, "annotations": annotations}}, ())


def test_saved_options():
    saved = json.loads((V1 / "user_options.json").read_text())
    requests = {name: parse_request(options) for name, options in saved.items()}
    assert requests == {
        "no GPU": Request(count=0),
        "any GPU": Request(count=1),
        "whole cards": Request(count=2, model="A100-SXM4-40GB", mode="exclusive", wait=True),
        "a share": Request(count=1, mode="shared", min_memory_gb=15.5),
        "a slice": Request(count=1, model="A30", mode="mig", mig_profile="1g.6gb.me"),
        "by REST": Request(count=1, model="t4", wait=True),
    }
    del saved["by REST"]  # JupyterHub saves that as it came
    assert {name: requests[name].to_options() for name in saved} == saved


def test_saved_terms():
    saved = {"gpu_count": 1, "gpu_duration": "90m", "gpu_borrow": True, "gpu_account": "équipe"}
    assert parse_request(saved).terms == Terms(duration=5400, borrow=True, account="équipe")
    assert parse_request(saved).to_options() == saved


def test_the_runs_in_a_servers_state():
    saved = json.loads((V2 / "runs.json").read_text())
    [run] = runs_in(SimpleNamespace(state={"gpu_runs": saved}))
    assert (run.id, run.is_detached, run.reason) == ("1a2b3c4d", True, "time_limit")
    assert asdict(run).items() >= saved[0].items()


def test_the_spawners_state(sandbox, monkeypatch, tmp_path):
    async def check():
        spawner, state = GPUSpawner(_mock=True), json.loads((V1 / "spawner_state.json").read_text())
        spawner.user.groups = []
        spawner.load_state(state)
        assert spawner.get_state().items() >= state.items()
        form = Markup(await spawner.get_options_form()).striptags()
        assert "stopped on 2 March at 09:30 UTC" in form
        assert "idle for 2 hours" in form
        spawner.load_state(state := json.loads((V2 / "spawner_state.json").read_text()))
        assert spawner.get_state().items() >= state.items()
        form = Markup(await spawner.get_options_form()).striptags()  # which would strip an unescaped <disk>
        assert "2 March at 09:30 UTC. Kubernetes says: Low on <disk>." in form

    monkeypatch.chdir(tmp_path)  # where the ledger goes
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(sandbox.control_plane.kubeconfig))
    asyncio.run(check())


@pytest.mark.parametrize(
    ("name", "whose", "claim", "holding"),
    [
        (
            "exclusive",
            ("ada", "train", ("ml", "équipe")),
            "5f0c1d2e",
            ("A100-SXM4-40GB", "exclusive", None, 2, 2),
        ),
        ("slice", ("bob", "", ()), "6a1b2c3d", ("A100-SXM4-40GB", "mig", "2g.10gb", 1, 2 / 7)),
        ("dra", ("cy", "", ("ml",)), "7b2c3d4e", ("L4", "exclusive", None, 1, 1)),
        ("profile", ("dee", "", ()), "8c3d4e5f", ("unknown", "exclusive", None, 1, 1)),
    ],
)
def test_running_pods(name, whose, claim, holding):
    pod = PODS[name]
    server = read_server(pod, ())
    assert ((server.user, server.name, server.groups), server.claim_id) == (whose, claim)
    assert holding_of(server, None, ()) == Holding(*holding)
    assert server.grant == json.loads(pod["metadata"]["annotations"]["gpu-spawner/grant"])
    inside = read_grant(env(pod))
    assert all(
        inside[key] == server.grant[key] for key in ("model", "mig_profile", "memory_gb", "shared", "count")
    )


def test_running_pods_keep_their_gpus():
    offers = World(*NODES, *({"kind": "Pod", **pod} for pod in PODS.values())).offers
    assert {offer.gpu.resource: offer.total - offer.free for offer in offers if offer.free < offer.total} == {
        "nvidia.com/gpu": 3,
        "nvidia.com/mig-2g.10gb": 1,
        "gpu.nvidia.com/nvidia-l4": 1,
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("exclusive", {"model": "a100", "count": 2}),
        ("slice", {"mig_profile": "2g.10gb"}),
        ("dra", {"model": "l4"}),
    ],
)
def test_a_new_pod_has_all_that_an_old_image_or_another_program_may_read(name, options):
    def marks(pod):
        annotations = pod["metadata"]["annotations"]
        return {
            **json.loads(annotations["gpu-spawner/grant"]),
            **env(pod),
            "claim": annotations["gpu-spawner/claim"],
            "label": pod["metadata"]["labels"]["gpu-spawner/gpu"],
            "resource claims": pod["spec"].get("resourceClaims"),
        }

    world, old = World(*NODES), marks(PODS[name])
    new = marks(place_on_gpu(world.pod, world.ask(**options), world.config, old["claim"]))
    assert {key: new.get(key) for key in old} == old


@pytest.mark.parametrize(
    ("text", "is_read"), [("20260302T093000.000000-0000000007", True), ("damaged", False)]
)
def test_the_users_id_on_a_pod(text, is_read):
    server = server_with("gpu-spawner/user-id", text)
    assert (server.user, server.user_id) == ("bob", text if is_read else None)


def test_the_lease_on_a_pod():
    lease = server_with("gpu-spawner/lease", text := (V2 / "lease.json").read_text()).lease
    assert lease == Lease(
        seconds=7200,
        latest_end=End(1772447400, "booking"),
        booked_until=1772451000,
        borrowed_at=1772443800.5,
        account="équipe",
        gpu_hours_per_week=10,
        budget_per_month=2000,
    )
    assert json.loads(LEASE.dump_json(lease)).items() >= json.loads(text).items()
    assert read_server(PODS["slice"], ()).lease is None


@pytest.mark.parametrize(
    "text",
    ['{"seconds": NaN}', '{"seconds": -1}', '{"latest_end": [1e99, "booking"]}', '{"budget_per_month": -1}'],
)
def test_a_damaged_lease_is_ignored(text):
    server = server_with("gpu-spawner/lease", text)
    assert (server.gpus, server.lease) == (1, None)


def test_a_grant_of_a_later_release_is_read_too():
    pod = json.loads(
        json.dumps(PODS["slice"]).replace('\\"version\\": 1', '\\"version\\": 2, \\"more\\": []')
    )
    grant = read_server(pod, ()).grant
    assert (grant["version"], grant["mig_profile"]) == (2, "2g.10gb")


@pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
def test_the_ledger(url):
    with make_engine(url, must_exist=False).begin() as connection:
        for statement in (V1 / "ledger.sql").read_text().split(";\n")[:-1]:
            connection.exec_driver_sql(statement)
    backup = Store(url, is_owner=False)  # as `gpu-spawner usage --ledger` reads it, with no migration
    assert [row["gpu_hours"] for row in backup.usage("user", 0, at(99))] == [20, 2, 0.5]
    assert [(row["account"], row["cost"]) for row in backup.usage("account", 0, at(99))] == [(None, None)] * 3
    store = Store(url)
    expected = [
        record("ada", 0, 10, groups=["ml", "équipe"], known=5, busy=1, server="train", idle_stop_at=at(9.5)),
        record("bob", 4, 12, SHARED_T4, idle_dry_run_at=at(5)),
        record("cy", 8, 9, Holding("A30", "mig", "2g.12gb", 1, 0.5), ["ml"], is_open=True),
    ]
    assert store.read() == expected
    hours = [
        (row["group"], row["gpu_hours"], row["busy_gpu_hours"]) for row in store.usage("group", 0, at(99))
    ]
    assert hours == [("ml", 20, 2), ("équipe", 20, 2), (None, 2, None), ("ml", 0.5, None)]

    store.write([continued := record("cy", 8, 11, expected[2].holding, ["ml"])])
    assert store.read() == [*expected[:2], continued]


def test_the_report_of_an_older_or_a_newer_image():
    first = '{"use": "idle", "utilization": 0.0, "is_running": false, "keep": false}'
    expected = Report(use="idle", utilization=0.0, is_running=False, keep=False)
    assert Report.model_validate_json(first) == expected
    assert Report.model_validate_json(first.replace("{", '{"more": 1, ')) == expected
