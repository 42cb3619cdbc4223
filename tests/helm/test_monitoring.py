"""The dashboard and the alert rules. tests/hub/test_metrics.py finds their metrics in a running hub."""

import json
import shutil
from pathlib import Path

import yaml

from tests.helm.charts import CHART, by_kind, read, render
from tests.support.tools import run

RULES, DASHBOARD = CHART / "files/alerts.yaml", CHART / "files/dashboard.json"


def monitoring(values):
    return by_kind(render(values, "--show-only", "templates/monitoring.yaml"))


def check_rules(path, groups):
    path.write_text(yaml.safe_dump({"groups": groups}))
    count = sum(len(group["rules"]) for group in groups)
    assert f"SUCCESS: {count} rules found" in run("promtool", "check", "rules", path)


def test_both_are_off_by_default():
    assert "monitoring.yaml" not in render()


def test_the_alerts_fire_when_they_should(tmp_path):
    rule = monitoring("prometheusRule: {create: true}")["PrometheusRule"]
    assert rule["metadata"]["namespace"] == "jupyterhub"
    check_rules(tmp_path / "rules.yaml", rule["spec"]["groups"])
    cases = shutil.copy(Path(__file__).with_name("alerts.test.yaml"), tmp_path)
    assert "SUCCESS" in run("promtool", "test", "rules", cases)


def test_the_rules_work_without_helm_and_with_another_selector(tmp_path):
    check_rules(tmp_path / "plain.yaml", read(RULES)["groups"])
    values = (
        """prometheusRule: {create: true, namespace: watch, labels: {release: kps}, selector: 'job="hub"'}"""
    )
    rule = monitoring(values)["PrometheusRule"]
    assert (rule["metadata"]["namespace"], rule["metadata"]["labels"]["release"]) == ("watch", "kps")
    check_rules(tmp_path / "rules.yaml", rule["spec"]["groups"])
    for expression in (each["expr"] for each in rule["spec"]["groups"][0]["rules"]):
        assert expression.count('{job="hub"') == expression.count("gpu_spawner_")


def test_the_dashboard_arrives_whole_and_its_queries_are_promql(tmp_path):
    config_map = monitoring("grafanaDashboard: {create: true}")["ConfigMap"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    dashboard = json.loads(config_map["data"]["gpu-spawner.json"])
    assert dashboard == json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert all(query.count('{namespace=~"$namespace"}') == query.count("gpu_spawner_") for query in queries)
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    check_rules(tmp_path / "queries.yaml", [{"name": "dashboard", "rules": rules}])
