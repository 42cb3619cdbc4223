"""A hub whose gpu_config is in a ConfigMap's volume."""

import html
import itertools
import re
import shutil

import pytest
import yaml

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.hub import running_hub
from tests.support.nodes import GPU, a100, t4

CONFIG = """
from gpu_spawner.hub import reloading
reloading.POLL_SECONDS = 0.05
c.JupyterHub.authenticate_prometheus = False
c.GPUSpawner.gpu_config = {path!r}
gpu_spawner.configure(c)
"""
LOADED_AT = "config_loaded_timestamp_seconds"


class Volume:
    """Is laid out and updated as the kubelet does it: the file is a link into `..data`, which is swapped."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self.file = folder / "gpu_config.yaml"
        self.file.symlink_to("..data/gpu_config.yaml")
        self.write("watch: cluster")

    def write(self, text):
        old = list(self._folder.glob("..version*"))
        (version := self._folder / f"..version{next(self._numbers)}").mkdir()
        if text is not None:
            (version / self.file.name).write_text(text)
        (link := self._folder / "..data_tmp").symlink_to(version.name)
        link.replace(self._folder / "..data")
        for folder in old:
            shutil.rmtree(folder)


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return Volume(tmp_path_factory.mktemp("volume"))


@pytest.fixture(scope="module")
def module_hub(sandbox, volume):
    with running_hub(sandbox, CONFIG.format(path=str(volume.file))) as hub:
        yield hub


@pytest.fixture
def change(hub, volume):
    def change(**config):
        before = hub.metrics()[LOADED_AT]
        volume.write(f"# {before}\n{yaml.safe_dump(config, sort_keys=False)}")
        eventually(lambda: hub.metrics()[LOADED_AT] > before)

    change()
    return change


def admins_page(hub):
    page = hub.user("admin").log_in().session.get(f"{hub.url}/gpu/admin/now").text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def test_a_limit_and_overrides_change_under_a_running_server_and_a_line(hub, cluster, change):
    cluster.add(a100(cards=2), t4())
    change(models={"A100": {"label": "Old", "override": {"mem_guarantee": "1G"}}})
    hub.catch_up()
    runner, first, second, newcomer = (hub.user() for _ in range(4))
    pod = runner.start({"gpu_model": "A100", "gpu_count": 2})
    first.wait(1, gpu_model="A100")
    second.wait(2, gpu_model="A100")
    assert "Old" in newcomer.log_in().form()

    # The key under which the waiters were rehearsed goes, and the new size leaves room for only one of them.
    models = {"A100-SXM4": {"label": "New", "override": {"mem_guarantee": "200G"}}}
    change(models=models, limits=[{"max_gpus": 1}], idle={"stop_after": "100s"})
    assert "New" in newcomer.form()
    assert [each["name"] for each in hub.offers() if "A100" in each["model"]] == ["New"]
    assert "your limit is 1" in newcomer.refusal({"gpu_count": 2}).lower()
    assert runner.report(use="busy").json()["interval"] == 10
    assert runner.pod["metadata"]["uid"] == pod["metadata"]["uid"]
    assert hub.stored_line() == [first.name, second.name]

    runner.stop()
    eventually(lambda: first.pod)
    assert first.outcome() is None
    assert first.pod["spec"]["containers"][0]["resources"]["requests"]["memory"] == str(200 * 2**30)
    second.hear("number 1 in line")
    assert second.pod is None
    first.stop()
    eventually(lambda: second.pod)
    assert second.outcome() is None


def test_the_nodes_are_discovered_anew(hub, cluster, change):
    cluster.add(node("own", {"example.org/card": 2}), node("plain", {GPU: 1}, {"example.org/model": "L4"}))
    pool = {"model": "A10G", "per_node": 8, "max_nodes": 1, "node_selector": {"pool": "a10g"}}
    change(resources={"example.org/card": "V100"}, model_label="example.org/model", pools=[pool])
    hub.expect_free({"V100": 2, "L4": 1, "A10G": 8})
    user = hub.user()
    user.start({"gpu_model": "V100"})
    hub.expect_free({"V100": 1, "L4": 1, "A10G": 8})

    change(model_label="example.org/model", limits=[{"max_gpus": 1}])
    hub.expect_free({"L4": 1})
    hub.catch_up()
    assert "your other servers have 1" in user.named("more").refusal({"gpu_count": 1})


def test_a_bad_file_leaves_the_last_good_one_in_force(hub, cluster, volume, change):
    cluster.add(a100())
    change(limits=[{"max_gpus": 1}])
    hub.catch_up()
    for text, problem in [
        (
            "pod:\n  override: {imagee: x}",
            "line 2: gpu_config.pod.override.imagee: not a KubeSpawner setting",
        ),
        ("<b>: 1", "gpu_config.<b>: unknown key"),
        ("ledger_url: postgresql://hub:s3cret@db/hub\n\tx", "line 2: not valid YAML"),
        ("", "it is empty"),
        (None, "No such file"),
    ]:
        volume.write(text)
        eventually(lambda problem=problem: problem in hub.log)
        assert problem in admins_page(hub)
        assert hub.metrics()["config_valid"] == 0
    assert "s3cret" not in hub.log
    assert "your limit is 1" in hub.user().refusal({"gpu_count": 2})
    assert hub.log.count("No such file") == 1

    change(limits=[{"max_gpus": 2}])
    assert hub.metrics()["config_valid"] == 1
    assert "has an error" not in admins_page(hub)
    assert hub.user().start({"gpu_count": 2})


def test_keys_that_need_a_restart_are_named_and_the_rest_is_taken_up(hub, cluster, change):
    cluster.add(t4())
    change(watch="namespace", ledger_url="other.sqlite", models={"T4": {"label": "Small"}})
    hub.expect_free({"T4": 1})
    assert hub.offers()[0]["name"] == "Small"
    assert "Restart the hub to change watch and ledger_url." in admins_page(hub)
    assert hub.metrics()["config_needs_restart"] == 1
    change()
    assert hub.metrics()["config_needs_restart"] == 0
