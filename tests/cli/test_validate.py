import json
import re
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from kubespawner import KubeSpawner
from traitlets import Int

from gpu_spawner.cli import main
from gpu_spawner.cli.sources import CHART_KEYS, read_source
from gpu_spawner.sandbox.objects import nvidia_node
from tests.helm.charts import CHART, HELM, ROOT, config_of, render
from tests.support.nodes import a100, t4

VALUES = """\
config:
  limits:
    - {max_gpus: 1, models: [T4, L40S], max_duration: 90m}
    - groups: vision
      max_gpus: 3
      models: any
      group_max_gpus: 6
    - {users: ada, max_gpus: 2}
  reservations:
    - {name: vision, groups: vision}
  accounts:
    vision: {budget_per_month: 2000}
    cs101: {}
"""
WITHOUT_KUBESPAWNER = (
    "import sys; sys.modules['kubespawner'] = None; from gpu_spawner.cli import main; main()"
)


class SiteSpawner(KubeSpawner):
    scratch_gb = Int(config=True)


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    l40s = nvidia_node("l40s", "NVIDIA-L40S", 46068, 2, taints=["reserved=vision:NoSchedule"])
    (tmp_path / "nodes.json").write_text(json.dumps([a100(), t4(), l40s]))

    def validate(text, options=""):
        (tmp_path / "gpus.yaml").write_text(text)
        return CliRunner().invoke(main, ["validate", "gpus.yaml", *options.split()])

    return validate


def rows(result):
    assert result.exit_code == 0, result.output
    return [re.split(r"  +", line.strip()) for line in result.stdout.splitlines() if line]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "pod:\n  override: {imagee: x}",
            "line 2: gpu_config.pod.override.imagee: not a KubeSpawner setting",
        ),
        (
            "config:\n  pod:\n    override:\n      mem_limit: 64Gi",
            "line 4: gpu_config.pod.override.mem_limit",
        ),
        ("models: {T4: {override: {extra_pod_config: {runtimeClass: x}}}}", "runtimeClass"),
        ("config:\n  limits:\n  - {max_gpu: 1}", "line 3: gpu_config.limits[0].max_gpu: unknown key"),
        ("config:\nlimits: []", "line 2: limits is not one of the chart's values: indent it under `config`"),
        ("rbac: {}\nconfg: {}", "line 2: confg is not one of the chart's values: the nearest one is config"),
        ("config: [a]", "gpu_config: should be a mapping"),
        ("config: {watch: namespace}", "leave config.watch out"),
        ("rbac: {scope: none}", "unless config.pools"),
        ("rbac: {scope: all}", "rbac.scope should be"),
        ("\n", "it is empty: write {} if you want the defaults"),
        ("reservations: [{name: '', groups: a}]", "reservations[0].name: it cannot be empty"),
        ("models: {T4: {price_per_hour: .nan}}", "price_per_hour: should be a finite number"),
        ("kind: Secret", "it has 0 ConfigMaps with gpu_config.yaml"),
        ("kind: ConfigMap\ndata: {gpu_config.yaml: 'pods: 1'}", "gpu_config.yaml: line 1: gpu_config.pods"),
    ],
)
def test_an_error_has_its_line_and_its_cause(validate, text, error):
    result = validate(text)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: gpus.yaml: ")
    assert error in result.stderr


def test_the_examples_are_valid(validate):
    for path in (CHART / "values.yaml", *HELM.glob("recipes/*"), ROOT / "jupyter_config/gpu_config.yaml"):
        assert rows(validate(path.read_text()))[0] == ["gpus.yaml: gpu_config is valid."]


def test_values_mean_what_helm_makes_of_them(tmp_path):
    accounts = dict.fromkeys(["vision", "cs101", "cs9", "Zoo", "cs", "cs-b", "cs_a", "csa", "é", "10a"])
    values = yaml.safe_dump(
        {"rbac": {"scope": "namespace"}, "config": {"accounts": accounts}}, sort_keys=False
    )
    (tmp_path / "values.yaml").write_text(values)
    (tmp_path / "manifests.yaml").write_text(rendered := render(values))
    for name in ("values.yaml", "manifests.yaml"):
        config = read_source(str(tmp_path / name)).config
        assert (list(config.accounts), config.watch) == (list(config_of(rendered)["accounts"]), "namespace")
    assert set(CHART_KEYS) == json.loads((CHART / "values.schema.json").read_text())["properties"].keys()


def test_a_sites_own_trait_needs_its_class(validate):
    text, option = "pod: {override: {scratch_gb: 5}}", f"--spawner-class {__name__}.SiteSpawner"
    assert "not a KubeSpawner setting" in validate(text).stderr
    assert "checked against SiteSpawner on KubeSpawner 7" in validate(text, option).stdout
    assert "expected an int" in validate(text.replace("5", "x"), option).stderr
    assert "cannot use the spawner class no.Such" in validate(text, "--spawner-class no.Such").stderr


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("pod: {override: {imagee: x}}", 3, "only partly checked"),
        ("limits: [{max_gpus: 1}]", 0, "gpu_config is valid"),
    ],
)
def test_without_kubespawner_overrides_are_never_called_valid(text, status, said):
    command = [sys.executable, "-c", WITHOUT_KUBESPAWNER, "validate", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode, said in done.stdout, "valid" in done.stdout) == (status, True, not status)


def test_an_outsider_is_shown_the_rule_that_withholds_each_gpu(validate):
    assert rows(validate(VALUES, "--from nodes.json"))[2:] == [
        ["A user in no group:"],
        ["SETTING", "VALUE", "DECIDED BY"],
        ["max_gpus", "1", "limits[0] on line 3, for everyone"],
        ["models", "T4, L40S", "limits[0] on line 3, for everyone"],
        ["max_duration", "90m", "limits[0] on line 3, for everyone"],
        ["OFFER", "FREE", "TOTAL", "PER SERVER", "NOTES"],
        ["T4", "1", "1", "1"],
        ["Not offered:"],
        ["A100-SXM4-40GB: not among the models of limits[0] on line 3, for everyone"],
        ["L40S: l40s is reserved for vision"],
    ]


def test_a_member_of_two_accounts_is_shown_each(validate):
    found = rows(validate(VALUES, "--from nodes.json --as-group vision --as-group cs101"))
    split = found.index(["A user in vision and cs101, with the account vision:"])
    as_student, as_owner = found[:split], found[split:]
    assert ["max_gpus", "1", "limits[0] on line 3, for everyone"] in as_student
    assert ["max_gpus", "3", "limits[1] on line 5, for vision"] in as_owner
    assert ["group_max_gpus", "6 for vision", "limits[1] on line 7, for vision"] in as_owner
    assert ["budget_per_month", "2000", "accounts.vision on line 12"] in as_owner
    assert ["A100-SXM4-40GB", "4", "4", "3"] in as_owner
    assert ["L40S", "2", "2", "2", "reserved for this user's groups"] in as_owner


def test_lent_gpus_sizes_and_prices_are_shown(validate):
    text = """
    reservations: [{name: vision, groups: vision, lend: true}]
    models: {L40S: {per_gpu: {cpu: 8, memory: 60G}, price_per_hour: 1.5}}
    """
    notes = "only to borrow; 8 CPUs and 60 GB of RAM with each; 1.5 an hour for a whole card"
    assert rows(validate(text, "--from nodes.json"))[-3:] == [
        ["A100-SXM4-40GB", "4", "4", "4"],
        ["T4", "1", "1", "1"],
        ["L40S", "2", "2", "2", notes],
    ]


def test_a_named_user_and_a_misspelt_group(validate):
    result = validate(VALUES, "--as-user Ada --as-group Vision")
    assert ["max_gpus", "2", "limits[2] on line 8, for ada"] in rows(result)
    assert "No setting names the group Vision. The nearest name is vision." in result.stderr


def test_an_override_that_rules_out_a_node_withholds_its_gpus(validate):
    found = rows(validate("models: {T4: {override: {node_selector: {disk: ssd}}}}", "--from nodes.json"))
    assert ["T4: t4 is ruled out by the site's node selector or affinity"] in found


def test_the_sites_own_selector_withholds_gpus_too(validate):
    found = rows(validate("{}", "--from nodes.json --node-selector kubernetes.io/hostname=t4"))
    assert ["T4", "1", "1", "1"] in found
    assert ["A100-SXM4-40GB: a100 is ruled out by the site's node selector or affinity"] in found


def test_other_commands_read_the_charts_values_too(validate):
    assert validate("config: {tolerate: [reserved]}").exit_code == 0
    inventory = ["inventory", "--from", "nodes.json"]
    without, with_values = (
        rows(CliRunner().invoke(main, [*inventory, *more])) for more in ([], ["--config", "gpus.yaml"])
    )
    assert [any(row[0] == "L40S" for row in each) for each in (without, with_values)] == [False, True]
