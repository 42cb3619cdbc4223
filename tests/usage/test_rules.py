"""The ledger's pure rules."""

import csv
import io

import pytest

from gpu_spawner.cluster.nodes import read_node
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.cluster.servers import Server
from gpu_spawner.config.schema import ConfigError, parse_config
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.sandbox.objects import node, nvidia_node
from gpu_spawner.usage import buffer
from gpu_spawner.usage.buffer import Buffer
from gpu_spawner.usage.period import file_name, read_period
from gpu_spawner.usage.reports import make_rows, to_csv
from gpu_spawner.usage.rules import Holding, holding_of, week_start
from tests.support.nodes import GPU, a100, t4
from tests.support.records import MONDAY, at, record
from tests.support.world import World, user_pod

SLICE = "nvidia.com/mig-{}".format
GKE = "cloud.google.com/gke-{}".format
GKE_SHARING = {GKE("gpu-sharing-strategy"): "time-sharing", GKE("max-shared-clients-per-gpu"): "3"}
GKE_A100 = {GKE("accelerator"): "nvidia-tesla-a100"}


def holding(manifest, requests, grant=None, **spec):
    server = Server(
        "ada", "", sum(requests.values()), read_demand(user_pod(requests, **spec)["spec"]), "", grant
    )
    return holding_of(server, manifest and read_node(manifest, {}), {})


def labelled(resource, units, **labels):
    return node(
        "n", {resource: units}, {f"nvidia.com/gpu.{key}": str(value) for key, value in labels.items()}
    )


@pytest.mark.parametrize(
    ("manifest", "resource", "mode", "cards"),
    [
        (a100(), GPU, "exclusive", 1),
        (t4(cards=2, replicas=4), GPU, "shared", 1 / 4),
        (t4(replicas=10, labels={"nvidia.com/gpu.sharing-strategy": "mps"}), GPU, "shared", 1 / 10),
        (labelled(f"{GPU}.shared", 8, product="Tesla-T4", replicas=8), f"{GPU}.shared", "shared", 1 / 8),
        (labelled(GPU, 12, product="Tesla-T4-SHARED", count=2), GPU, "shared", 1 / 6),
        (labelled(GPU, 12, product="Tesla-T4-SHARED"), GPU, "shared", 1),
        (a100(slices={"3g.20gb": 2}), SLICE("3g.20gb"), "mig", 3 / 7),
        (a100(slices={"1g.10gb": 4}), SLICE("1g.10gb"), "mig", 1 / 7),
        (a100(slices={"1g.5gb.me": 1}), SLICE("1g.5gb.me"), "mig", 1 / 7),
        (a100(slices={"1c.3g.20gb": 3}), SLICE("1c.3g.20gb"), "mig", 1 / 7),
        (nvidia_node("n", "NVIDIA-A30", 24576, slices={"2g.12gb": 2}), SLICE("2g.12gb"), "mig", 1 / 2),
        (node("n", {SLICE("1g.6gb"): 4}), SLICE("1g.6gb"), "mig", 1 / 4),
        (labelled(GPU, 4, product="NVIDIA-RTX-PRO-6000-Blackwell-MIG-1g.24gb"), GPU, "mig", 1 / 4),
        (labelled(GPU, 4, product="NVIDIA-H100-NVL-MIG-1g.24gb"), GPU, "mig", 1 / 7),
        (labelled(GPU, 14, product="A100-SXM4-40GB-MIG-1g.5gb-SHARED", replicas=2), GPU, "mig", 1 / 14),
        (
            a100(slices={"2g.10gb": 6}, labels={"nvidia.com/mig-2g.10gb.replicas": "2"}),
            SLICE("2g.10gb"),
            "mig",
            1 / 7,
        ),
        (node("n", {GPU: 3}, GKE_A100 | GKE_SHARING), GPU, "shared", 1 / 3),
        (
            node("n", {GPU: 9}, GKE_A100 | GKE_SHARING | {GKE("gpu-partition-size"): "2g.10gb"}),
            GPU,
            "mig",
            2 / 21,
        ),
        (node("n", {"amd.com/cpx_nps4": 8}), "amd.com/cpx_nps4", "mig", 1 / 8),
        (
            node("n", {"gpu.intel.com/i915": 10}, {"gpu.intel.com/device.count": "2"}),
            "gpu.intel.com/i915",
            "shared",
            1 / 5,
        ),
    ],
)
def test_a_unit_counts_as_its_fraction_of_a_card(manifest, resource, mode, cards):
    found = holding(manifest, {resource: 1})
    assert (found.mode, found.count, found.cards) == (mode, 1, pytest.approx(cards))


def test_whole_cards_beside_renamed_shares_stay_whole():
    manifest = labelled(f"{GPU}.shared", 4, product="Tesla-T4", replicas=4)
    manifest["status"]["allocatable"][GPU] = "2"
    assert holding(manifest, {GPU: 2}) == Holding("T4", "exclusive", None, 2, 2)
    assert holding(manifest, {GPU: 2, f"{GPU}.shared": 1}) == Holding("T4", "exclusive", None, 3, 2.25)


def test_without_the_node_the_pod_tells_what_it_can():
    grant = {"model": "L4", "shared": True, "resource": GPU}
    assert holding(None, {GPU: 1}, grant) == Holding("L4", "shared", None, 1, 1)
    assert holding(None, {GPU: 1}, grant, nodeSelector=GKE_SHARING).cards == 1 / 3
    assert holding(None, {SLICE("2g.10gb"): 1}) == Holding("unknown", "mig", "2g.10gb", 1, 2 / 7)


def test_the_week_counts_what_is_written_and_what_is_not_and_begins_anew_on_monday():
    assert [week_start(at(hours)) for hours in (-0.001, 0, 167.999)] == [at(-168), MONDAY, MONDAY]
    kept = Buffer()
    kept.recover([record("ada", -9, 2.5), record("bob", 0, 3.5)], [])
    kept.begin(record("ada", -3, -3))
    kept.begin(ended := record("ada", 1, 1))
    kept.end(ended.claim_id, at(2))
    assert kept.meters(at(10)).hours("ada").used == 5 + 2 * 10 + 2 * 1
    kept.settle(list(kept.ended.values()), MONDAY)
    assert not kept.ended
    assert kept.meters(at(10)).hours("ada").used == 27
    assert kept.meters(at(169)).hours("ada").used == 2
    kept.settle((), at(168))
    assert not kept.written


def test_what_a_hub_saw_before_it_could_read_the_ledger_is_added_to_what_earlier_hubs_left():
    kept = Buffer()
    kept.begin(record("stays", 0, 9, known=1, busy=1))
    in_ledger = [record(user, 0, 4, known=4, busy=2, is_open=True) for user in ("stays", "gone")]
    from_fallback = [
        record("stays", 0, 6, known=6, busy=3, is_open=True),
        record("gone", 0, 5),
        record("new", 5, 6),
    ]
    kept.recover(in_ledger, from_fallback)
    assert list(kept.open.values()) == [record("stays", 0, 9, known=7, busy=4, is_open=True)]
    assert list(kept.ended.values()) == [record("gone", 0, 5, known=4, busy=2), record("new", 5, 6)]


def test_what_cannot_be_written_is_bounded(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_UNWRITTEN", 2)
    kept = Buffer()
    for start in range(5):
        kept.begin(record("ada", start, start))
        kept.end(f"ada-{start}", at(9))
    assert (list(kept.ended), kept.dropped) == (["ada-3", "ada-4"], 3)


def test_hours_that_are_used_up_refuse_a_request_and_a_profile():
    limits = [{"gpu_hours_per_week": 10, "max_gpus": 2}, {"groups": "ml", "gpu_hours_per_week": 20.5}]

    def world(**state):
        return World(a100(), config={"limits": limits}, pod=user_pod({GPU: 1}), **state)

    for verdict in (world(hours_used=10).ask(count=1), world(hours_used=11).adopt()):
        assert verdict.reason == "limit"
        assert verdict.message.startswith("You have used all of your 10 GPU-hours for this week.")
    assert [offer.max_free for offer in world(hours_used=10).offers] == [0]
    assert world(hours_used=9.99).ask(count=2).count == 2
    assert "less than 0.1 of your 10" in world(hours_used=9.99).allowance.summary()
    assert world(hours_used=10.2, groups=["ml"]).allowance.summary() == (
        "Your limit is 2 GPUs at a time. You have 10.3 of your 20.5 GPU-hours left this week. "
        "A new week begins on Monday at 00:00 UTC."
    )
    assert "at most 10 of your 10" in world(knows_all_hours=False).allowance.summary()
    assert World(config={"limits": [{"gpu_hours_per_week": 0}]}).allowance.has_no_gpus


@pytest.mark.parametrize(
    "config",
    [{"limits": [{"gpu_hours_per_week": value}]} for value in (-1, True, "nan", "lots")]
    + [{"ledger_url": url} for url in ("mysql://a:s3cret@db/x", "sqlite://", "sqlite:///:memory:", " ")],
)
def test_bad_settings_are_refused(config):
    with pytest.raises(ConfigError, match=r"gpu_hours_per_week|ledger_url") as caught:
        parse_config(config)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("ada-1@example.org", "ada-1@example.org"),
        ('a,"b"', 'a,"b"'),
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@sum(a1)", "'@sum(a1)"),
        ("\t=1", "' =1"),
        ("a\r\n=1", "a  =1"),
        ("a;=1", "a;'=1"),
        ("\uff1d1", "'\uff1d1"),
    ],
)
def test_no_cell_of_the_csv_is_a_formula(name, cell):
    text = to_csv("user", make_rows("user", {(name, name, "mig"): (0.00001, 0, 0, 1, 0, 0, None)}))
    _, row = csv.reader(io.StringIO(text))
    assert row == [cell, cell, "mig", "0.00001", "", "0", "1", "0", "0", ""]


def test_a_csv_has_the_mark_for_excel_unless_it_was_released_without():
    assert [to_csv(by, [])[0] for by in ("user", "account", "account,user")] == ["u", "\ufeff", "\ufeff"]
    assert to_csv("user", [], for_excel=True).startswith("\ufeffuser,")


def test_a_csv_is_named_for_its_period():
    assert file_name("user", MONDAY, at(168)) == "gpu-usage-by-user-2026-03-02-to-2026-03-08.csv"
    assert file_name("model", at(1), at(24)) == "gpu-usage-by-model-2026-03-02T0100Z-to-2026-03-03T0000Z.csv"
    assert file_name("group", -(10**12), at(9.5)) == "gpu-usage-by-group-to-2026-03-02T0930Z.csv"


def test_times():
    now = at(100)
    assert read_period(None, " ", now) == (0, now)
    assert read_period("2026-03-02", "2026-03-02t09:00z", now) == (MONDAY, at(9))
    assert read_period("2026-03-02 02:00", "2026-03-02T09:00 02:00", now) == (at(2), at(7))
    assert read_period("2D", "90m", now) == (at(52), at(98.5))
    for since, until in (("soon", None), ("1M", None), ("2026-13-01", None), (None, "9" * 999), ("1d", "2d")):
        with pytest.raises(InputError, match=r"since|until"):
            read_period(since, until, now)


def test_a_share_of_hamis_is_its_fraction_of_a_card():
    manifest = node("n", {GPU: 5})
    manifest["metadata"]["annotations"] = {
        "hami.io/node-nvidia-register": "GPU-1,5,15360,100,Tesla T4,0,true:"
    }
    assert holding(manifest, {GPU: 1}).cards == 1 / 5
