"""Real single-user servers, which read the stand-in for NVML, and the real jupyterhub-idle-culler."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from tests.support.browser import chromium, log_in
from tests.support.cluster import eventually
from tests.support.hub import ADMIN_TOKEN, at_once, running_hub
from tests.support.nodes import a100
from tests.support.nvml import DRIVER_NOT_LOADED, StandIn
from tests.support.pods import env

CONFIG = """
import json, pathlib

def real_server(spawner):
    path = pathlib.Path({folder!r}, spawner.user.name, "environment")
    if path.exists():
        spawner.environment = json.loads(path.read_text())
        spawner.cmd = ["env", "-u", "GPU_SPAWNER_SIMULATED", "jupyterhub-singleuser", "--allow-root"]

c.KubeSpawner.pre_spawn_hook = real_server
c.KubeSpawner.default_url = "/lab"
c.KubeSpawner.http_timeout = 120
c.GPUSpawner.gpu_config = {{"idle": {idle}}}
gpu_spawner.configure(c)
"""


@pytest.fixture
def start(tmp_path, cluster):
    cluster.add(a100(cards=8))

    def start(user, **figures):
        (folder := tmp_path / user.name).mkdir()
        user.nvml = StandIn(folder)
        user.gpu = user.nvml.add(**figures)
        (folder / "environment").write_text(json.dumps(user.nvml.environment))
        user.start({"gpu_count": 1})
        return user

    return start


def hub_with(sandbox, tmp_path, **idle):
    return running_hub(sandbox, CONFIG.format(folder=str(tmp_path), idle=idle))


def report(hub, user, token=None, **fields):
    token = token or env(user.pod)["JUPYTERHUB_API_TOKEN"]
    return hub.api("POST", "/gpu/activity", token, json={"use": "idle", "is_running": False, **fields})


def last_activity(user):
    return user.hub.api("GET", f"/users/{user.name}").json()["servers"][""]["last_activity"]


def test_idle_is_warned_and_stopped_and_busy_kept_failing_and_silent_are_not(sandbox, tmp_path, start):
    with hub_with(sandbox, tmp_path, stop_after="10s", warn_before="8s") as hub, chromium() as browser:
        hub.expect_free({"A100-SXM4-40GB": 8})
        idle, busy, failing, silent = (hub.user() for _ in range(4))
        page = log_in(browser, hub.url, idle.name)
        at_once(lambda user: start(user, utilization=90), [idle, busy, failing])
        silent.start({"gpu_count": 1})
        failing.nvml.fail(DRIVER_NOT_LOADED)

        home = next(sandbox.processes.folder.glob(f"homes/*-{idle.name}"))
        (home / "notes.txt").touch()
        page.goto(f"{hub.hub.url}/user/{idle.name}/lab/tree/notes.txt")
        page.locator(".jp-FileEditor .cm-content").fill("unsaved work", timeout=120_000)
        idle.gpu.utilization = 0
        expect(page.get_by_role("timer")).to_contain_text("Your server stops in 0:0")
        with page.expect_response("**/gpu-spawner/api/keep*") as kept:
            page.get_by_role("button", name="Keep my GPU").click()
        kept_at = time.monotonic()
        assert kept.value.status == 204
        eventually(lambda: (home / "notes.txt").read_text() == "unsaved work")

        eventually(lambda: idle.pod is None)
        assert time.monotonic() - kept_at > 9
        eventually(lambda: not hub.api("GET", f"/users/{idle.name}").json()["servers"])
        assert all(user.pod for user in (busy, failing, silent))

        hub.hub.process.signal(signal.SIGKILL)
        hub.hub.process.popen.wait()
        hub.hub.start()
        page.goto(f"{hub.url}/spawn")
        expect(page.locator("#gpu-reclaimed")).to_contain_text("the GPU had been idle for")

        # The culler goes by activity alone, and only one of them does any work.
        culler = [
            sys.executable,
            "-m",
            "jupyterhub_idle_culler",
            f"--url={hub.url}/api",
            "--timeout=10",
            "--cull-every=1",
        ]
        before = last_activity(busy)
        eventually(lambda: last_activity(busy) > before)  # it has found the hub again
        with subprocess.Popen(
            culler, env={"JUPYTERHUB_API_TOKEN": ADMIN_TOKEN}, stderr=subprocess.DEVNULL
        ) as process:
            try:
                eventually(lambda: failing.pod is None and silent.pod is None)
            finally:
                process.terminate()
        assert busy.pod
        hub.stop_all()


def test_a_server_reports_only_for_itself_and_exempt_unneeded_and_dry_runs_stop_nothing(
    sandbox, cluster, tmp_path
):
    cluster.add(a100(cards=3), node("cpu"))
    idle = {"stop_after": "1s", "exempt_groups": "staff", "only_when_needed": True, "dry_run": True}
    with hub_with(sandbox, tmp_path, **idle) as hub:
        hub.expect_free({"A100-SXM4-40GB": 3})
        user, exempt = hub.user(), hub.user(groups=["staff"])
        for each in (user, exempt):
            each.start({"gpu_count": 1})
        user.named("cpu").start({})
        note = {"note": f"Server at /user/{user.name}/"}
        lookalike = hub.api("POST", f"/users/{user.name}/tokens", json=note).json()["token"]
        assert [report(hub, user, token).status_code for token in (lookalike, user.token, ADMIN_TOKEN)] == [
            403
        ] * 3
        assert report(hub, user.named("cpu")).status_code == 409
        assert report(hub, user, utilization=7).status_code == 400
        assert report(hub, user, more="x" * 1024).status_code == 413

        def report_for(seconds):
            for _ in range(4 * seconds):
                assert [report(hub, each).json()["stop_in"] for each in (user, exempt)] == [None, None]
                time.sleep(0.25)

        report_for(2)
        assert "Would stop" not in hub.log
        cluster.hold("a100", {"nvidia.com/gpu": 1})
        eventually(lambda: report_for(1) or "Would stop" in hub.log)
        report_for(1)
        assert re.findall(r"Would stop \(a dry run\) (\w+)", hub.log) == [user.name]
        assert user.pod
        token = env(user.pod)["JUPYTERHUB_API_TOKEN"]
        eventually(lambda: 429 in at_once(lambda _: report(hub, user, token).status_code, range(30)))
        hub.stop_all()
