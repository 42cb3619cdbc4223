"""The university's recipe on a real hub, from its values file to a month's bill."""

import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from gpu_spawner.sandbox.objects import node, nvidia_node
from gpu_spawner.store.location import FILE_NAME
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import Holding, Record
from tests.helm.charts import HELM, by_kind, overlay_python, read, render
from tests.support.cluster import eventually
from tests.support.hub import running_hub
from tests.support.nodes import a100, t4

RECIPE = read(HELM / "recipes/university.yaml")
SITE = """
c.KubeSpawner.image = "uni/r:4"
c.JupyterHub.authenticate_prometheus = False
"""
L40S = {"gpu_model": "L40S"}


def owned_by(group):
    return {"labels": {"example.org/owner": group}}


def config_map(**changes):
    return by_kind(render(yaml.safe_dump({"config": RECIPE["config"] | changes})))["ConfigMap"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def hub(sandbox, root):
    with running_hub(sandbox, SITE + overlay_python(config_map(), root)) as hub:
        yield hub


def upgrade(hub, root, **changes):
    """As `helm upgrade` and the kubelet would."""
    loaded_at, (file,) = hub.metrics()["config_loaded_timestamp_seconds"], root.rglob("gpu_config.yaml")
    (new := root / "new").write_text(config_map(**changes)["data"][file.name])
    new.replace(file)
    eventually(lambda: hub.metrics()["config_loaded_timestamp_seconds"] > loaded_at)


def bill(hub, since, until):
    query = {"by": "account,user", "since": since.isoformat(), "until": until.isoformat()}
    return hub.api("GET", "/gpu/usage", params=query).json()


def test_an_owner_takes_a_gpu_back_and_a_limit_changes_under_running_servers(hub, root, cluster):
    cluster.add(
        *(nvidia_node(f"vision-{n}", "NVIDIA-L40S", 46068, 1, **owned_by("vision")) for n in (1, 2)),
        a100("nlp-1", **owned_by("nlp")),
        a100("nlp-2", slices={"1g.5gb": 28}, **owned_by("nlp")),
        a100("robotics-1", **owned_by("robotics")),
        t4("course", replicas=8),
        node("cpu"),
    )
    hub.catch_up()
    began = datetime.now(UTC)
    older, newer = hub.user(groups=["nlp"]), hub.user(groups=["cs101", "nlp"]).named("paper")
    owner = hub.user(groups=["vision"])
    assert "You may not use GPUs" in hub.user().refusal(L40S)
    assert "You can borrow" in older.refusal(L40S)
    for borrower in (older, newer):
        pod = borrower.start({**L40S, "gpu_borrow": True})
    (container,) = pod["spec"]["containers"]
    assert (container["image"], container["resources"]["requests"]["cpu"]) == ("uni/r-cuda:4", "4")

    assert owner.wait(1, **L40S)["gpu_estimated_start"]
    eventually(lambda: newer.report(use="busy").json()["reason"] == "owner")
    owner.stop()
    eventually(lambda: newer.change(method="GET").json()["end_reason"] == "time_limit")

    limits = [*RECIPE["config"]["limits"], {"users": [older.name], "max_gpus": 0, "max_duration": "1s"}]
    models = RECIPE["config"]["models"] | {"L40S": {"price_per_hour": 100}}
    before = older.change(method="GET").json()["ends_at"]
    upgrade(hub, root, warn_before="2s", limits=limits, models=models)
    assert "You may not use GPUs" in older.named("more").refusal({"gpu_count": 1})
    assert owner.start(L40S)["spec"]["nodeName"] == pod["spec"]["nodeName"]
    status = newer.expect_change("waiting")
    assert (status["has_gpu"], status["place"]) == (False, 1)
    assert "needed it back" in status["message"]
    assert older.change(method="GET").json()["ends_at"] == before
    owner.stop()
    newer.expect_change("held")
    hub.stop_all()

    rows = bill(hub, began - timedelta(minutes=1), datetime.now(UTC) + timedelta(minutes=1))["usage"]
    prices = {(row["account"], row["user"]): row["cost"] / row["gpu_hours"] for row in rows}
    expected = {("nlp", older.name): 0.9, ("nlp", newer.name): 0.9, ("vision", owner.name): 100}
    assert prices == pytest.approx(expected, rel=0.05)


def test_a_borrower_who_waits_for_another_gpu_goes_on_waiting_for_that(hub, root, cluster):
    cluster.add(
        nvidia_node("vision-1", "NVIDIA-L40S", 46068, 1, **owned_by("vision")),
        a100("nlp-1", 1, **owned_by("nlp")),
        node("cpu"),
    )
    upgrade(hub, root, warn_before="1s")
    hub.catch_up()
    borrower, colleague, owner = (hub.user(groups=[group]) for group in ("nlp", "nlp", "vision"))
    colleague.start({"gpu_model": "A100"})
    borrower.start({**L40S, "gpu_borrow": True})
    assert borrower.change({"gpu_model": "A100", "gpu_wait": True}).status_code == 202
    owner.start(L40S)
    status = borrower.expect_change("waiting")
    assert (status["has_gpu"], status["what"]) == (False, "1 A100-SXM4-40GB GPU")
    hub.stop_all()


def test_a_months_bill_agrees_with_sums_made_here(hub):
    until = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    since = (until - timedelta(days=1)).replace(day=1)
    first, last, choose = since.timestamp(), until.timestamp(), random.Random(1)
    records, costs, hours = [], Counter(), 0
    for number in range(400):
        user, account = (
            choose.choice(["josé", "ada", "bob"]),
            choose.choice([*RECIPE["config"]["accounts"], None]),
        )
        cards, price = choose.choice([1 / 7, 0.25, 1, 3]), choose.choice([0.4, 1.5, 1.75])
        start = choose.uniform(first - 3 * 86400, last - 60)
        end = min(start + choose.uniform(60, 3 * 86400), time.time())
        holding = Holding("A100", "exclusive", None, 1, cards)
        records.append(Record(str(number), user, "", (), holding, start, end, account=account, price=price))
        if (held := cards * (min(end, last) - max(start, first)) / 3600) > 0:
            costs[account, user] += held * price
            hours += held
    eventually(lambda: hub.api("GET", "/gpu/usage").ok)
    Store(str(hub.hub.folder / FILE_NAME)).add(records)

    report = bill(hub, since, until)
    rows = [row for row in report["usage"] if row["model"] == "A100"]
    assert {(row["account"], row["user"]): row["cost"] for row in rows} == pytest.approx(costs)
    assert (report["total"]["cost"], report["total"]["gpu_hours"]) == pytest.approx((costs.total(), hours))
    assert sum(each["cost"] for each in report["accounts"]) == pytest.approx(costs.total())
