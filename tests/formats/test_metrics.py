"""The metrics, which dashboards and alerts name."""

import re

from tests.support.cluster import eventually
from tests.support.hub import running_hub
from tests.support.nodes import t4

KIND = "mig_profile mode model"
STATES = ("capacity", "free", "busy", "idle", "unknown_use", "foreign", "promised", "hidden")
UNLABELLED = (
    "hidden_nodes waiting_servers longest_wait_seconds pending_servers reclaims_total dry_run_reclaims_total "
    "ledger_writing ledger_unwritten_records wait_seconds_count wait_seconds_sum background_waiting_servers "
    "held_servers longest_blocked_wait_seconds config_valid config_needs_restart "
    "config_loaded_timestamp_seconds"
)
LABELS = {
    **{f"{state}_gpus": KIND for state in STATES},
    **dict.fromkeys(UNLABELLED.split(), ""),
    "wait_seconds_bucket": "le",
    "refusals_total": "reason",
    "snapshot_age_seconds": "watch",
    "watch_up": "watch",
}
VALUES = {
    "reason": "malformed impossible limit taken no_room out_of_service unavailable line_full cancelled "
    "timed_out quota pod_failed booked",
    "watch": "nodes pods servers",
}


def test_names_labels_and_label_values(sandbox, cluster):
    cluster.add(t4())
    config = "c.JupyterHub.authenticate_prometheus = False\ngpu_spawner.configure(c)"
    with running_hub(sandbox, config) as hub:

        def check():
            series = hub.metrics()
            found = {each.partition("{")[0]: " ".join(re.findall(r"(\w+)=", each)) for each in series}
            assert found.items() >= LABELS.items()
            for label, values in VALUES.items():
                assert set(re.findall(rf'{label}="(\w+)"', " ".join(series))) >= set(values.split())
            return True

        eventually(check)
