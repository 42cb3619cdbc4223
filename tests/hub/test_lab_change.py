"""A day's changes of GPU and extensions, in JupyterLab under a real hub."""

import re

from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from tests.panel.documents import edit
from tests.support.browser import chromium, log_in
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import assert_no_gpu

CONFIG = """
c.KubeSpawner.cmd = ["jupyterhub-singleuser", "--allow-root"]
c.KubeSpawner.args = [
    "--LabApp.expose_app_in_browser=True", "--GPUMonitor.line_interval=0.2", "--GPUMonitor.release_after=3600"
]
c.KubeSpawner.default_url = "/lab"
c.KubeSpawner.http_timeout = 120
c.GPUSpawner.gpu_config = {"limits": [{"max_duration": "4h", "default_duration": "2h"}]}
gpu_spawner.configure(c)
"""
SLOW = {"timeout": 180_000}


class Lab:
    def __init__(self, page):
        self.page, self.offers = page, page.locator(".jp-Gpu-offersStatus")
        self.time_left = page.locator(".jp-Gpu-timeStatus")

    def click(self, name):
        self.offers.get_by_role("button", name=name).click(**SLOW)

    def extend_for(self, hours):
        dialog = self.page.locator(".jp-Dialog")
        dialog.get_by_label("hours").fill(str(hours))
        dialog.get_by_role("button", name="Extend").click()

    def run_in_terminal(self, command):
        script = """async command => {
            const terminal = await jupyterapp.serviceManager.terminals.startNew();
            terminal.send({type: "stdin", content: [`${command}\\r`]});
        }"""
        self.page.evaluate(script, command)

    def expect(self, gpu, *documents):
        """Waits until the page is back on a server with or without a GPU, with these documents open."""
        expect(self.offers).to_contain_text("Give back" if gpu else "Get a GPU", **SLOW)
        tabs = self.page.locator("#jp-main-dock-panel .lm-TabBar-tabLabel", has_text=".txt")
        expect(tabs).to_have_text(list(documents))
        expect(self.page.locator(".jp-Dialog")).to_have_count(0)


def test_get_a_gpu_wait_for_another_and_give_it_back(hub, cluster, sandbox):
    cluster.add(a100(cards=1), t4(), node("cpu"))
    others = cluster.hold("a100", {GPU: 1})
    hub.catch_up()
    user = hub.user().named("thesis")
    with chromium() as browser:
        first = Lab(page := log_in(browser, hub.url, user.name, viewport={"width": 1366, "height": 768}))
        user.start({})
        home = next(sandbox.processes.folder.glob(f"homes/*-{user.name}--thesis"))
        for name in ("a.txt", "b.txt", "c.txt"):
            (home / name).touch()
        page.goto(f"{hub.hub.url}/user/{user.name}/thesis/lab/tree/a.txt")
        first.expect(False, "a.txt")
        second = Lab(page.context.new_page())
        second.page.goto(f"{hub.hub.url}/user/{user.name}/thesis/lab/workspaces/other/tree/c.txt")
        second.expect(False, "c.txt")
        for lab, name in ((second, "c.txt"), (first, "a.txt"), (first, "b.txt")):
            edit(lab, name, "unsaved")

        first.click("Get a GPU")
        page.get_by_role("radio", name="T4").first.check()
        page.locator("#gpu-change-submit").click()
        first.expect(True, "a.txt", "b.txt")
        assert user.pod["spec"]["nodeName"] == "t4"
        assert [(home / name).read_text() for name in ("a.txt", "b.txt", "c.txt")] == ["unsaved"] * 3
        second.expect(True, "c.txt")
        expect(first.time_left).to_contain_text(re.compile(r"^(2 h|1 h 5\d min) left"))
        first.time_left.get_by_role("button", name="Extend").click()
        first.extend_for(5)
        expect(page.locator(".jp-Dialog").get_by_role("alert")).to_contain_text("4 hours")
        first.extend_for(3)
        for lab in (first, second):
            expect(lab.time_left).to_contain_text(re.compile(r"^(3 h|2 h 5\d min) left"))
        second.page.close()

        assert user.change({"gpu_model": "A100", "gpu_wait": True, "gpu_duration": "9m"}).status_code == 202
        focus = "window.dispatchEvent(new Event('focus'))"
        eventually(lambda: page.evaluate(focus) and "Number 1 in line" in first.offers.inner_text())
        cluster.api.delete(others)
        expect(page).to_have_title(re.compile(r"^\d:\d\d Your A100.* is ready"))
        assert user.pod["spec"]["nodeName"] == "t4"
        first.click("Take it")
        page.locator("#gpu-change-held").get_by_role("button", name="Restart with").click()
        warning = page.locator(".Toastify__toast", has_text="Your time with this GPU is running out.")
        warning.get_by_role("button", name="Extend").click(**SLOW)
        expect(first.time_left).to_contain_text(re.compile(r"^(2 h|1 h 5\d min) left"))
        first.expect(True, "a.txt", "b.txt")
        assert user.pod["spec"]["nodeName"] == "a100"

        first.run_in_terminal("gpu-spawner release")
        first.click("Keep my GPU")
        first.click("Give back")
        page.locator("#gpu-change-submit").click()
        first.expect(False, "a.txt", "b.txt")
        assert_no_gpu(user.pod)
