"""The admin's page, on a hub with a page.html of its own and under a Content-Security-Policy."""

import csv
import re
import time
from pathlib import Path

from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from gpu_spawner.store.location import FILE_NAME
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import HOUR, Holding, Record
from tests.support.browser import chromium, log_in
from tests.support.cluster import eventually
from tests.support.hub import new_session, running_hub
from tests.support.nodes import GPU, a100

BASE_URL = "/prefix/"
# A slow machine's late reports are no gap, and its slow ledger is waited for.
PATIENT = """
from gpu_spawner.idle import rules as idle
from gpu_spawner.admin import history
idle.GRACE_SECONDS = history.PATIENCE_SECONDS = 600
"""
CONFIG = (
    PATIENT
    + """
import pathlib
pathlib.Path("site").mkdir()
pathlib.Path("site/page.html").write_text('''{% extends "templates/page.html" %}
{% block nav_bar_left_items %}{{ super() }}<li>Our {{ ours }}</li>{% endblock %}
{% block footer %}{% do [].append(1) %}Our footer{% endblock %}''')
c.JupyterHub.template_paths = ["site"]
c.JupyterHub.jinja_environment_options.update({"extensions": ["jinja2.ext.do"]})
c.JupyterHub.template_vars = {"ours": "item", "announcement_gpu_usage": "A <note>"}
policy = "default-src 'self'; img-src 'self' data:"
c.JupyterHub.tornado_settings["headers"] = {"Content-Security-Policy": policy}
c.JupyterHub.load_groups = {"class": {"users": []}}
c.JupyterHub.load_roles += [
    {"name": "viewer", "users": ["viewer"],
     "scopes": ["admin-ui", "read:servers", "delete:servers!group=class"]},
    {"name": "teacher", "users": ["teacher"], "scopes": ["admin-ui", "admin:servers!group=class"]},
]
c.GPUSpawner.gpu_config = {"idle": {"stop_after": "1h", "warn_before": "1h"}}
gpu_spawner.configure(c)
"""
)
BLIND_CONFIG = (
    PATIENT
    + """
c.JupyterHub.authenticate_prometheus = False
c.GPUSpawner.gpu_config = {}
gpu_spawner.configure(c)
"""
)
MARKUP = "<img src=x>&\"'"
LINK = 'href="/prefix/hub/gpu/admin"'


def get(user, route="gpu/admin"):
    return user.session.get(f"{user.hub.url}/{route}")


def words(response):
    assert response.status_code == 200, response.text
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())


def test_the_page_and_its_link_go_by_scope(hub, cluster):
    cluster.add(a100())
    hub.catch_up()
    pupil, other = hub.user(groups=["class"]), hub.user()
    for user in (pupil, other):
        user.start({"gpu_count": 1})
    for name, may in (("admin", True), ("viewer", True), ("teacher", False), (other.name, False)):
        user = hub.user(name).log_in()
        assert {get(user, route).status_code for route in ("gpu/admin", "gpu/admin/now")} == {
            200 if may else 403
        }
        for route in ("home", "gpu/admin", "no-such-page"):
            page = get(user, route).text
            assert (page.count(LINK), "Our item" in page, "Our footer" in page) == (may, True, True)
    assert 429 in (pupil.report(use="busy").status_code for _ in range(100))
    viewer = hub.user("viewer").log_in()
    assert re.findall(r'data-name="(\w+)"', get(viewer).text) == [pupil.name]
    assert other.name in words(get(viewer))
    assert get(viewer, "gpu/admin?period=ever").status_code == 400
    with new_session() as nobody:
        assert "/hub/login" in nobody.get(f"{hub.url}/gpu/admin").url
        assert nobody.get(f"{hub.url}/gpu/admin/now").status_code == 403


def test_an_admin_sees_who_holds_what_and_stops_an_idle_server(hub, cluster):
    cluster.add(a100(cards=5), a100("away", 2, taints=["repair=fan:NoSchedule"]))
    cluster.hold("a100", {GPU: 1})
    hub.catch_up()
    busy, idle, silent, late = (
        hub.user("busy"),
        hub.user("idle").named("lab"),
        hub.user("silent"),
        hub.user("late"),
    )
    start = time.time() - 10 * 24 * HOUR
    old = Record("old", MARKUP, "", (), Holding("T4", "exclusive", None, 2, 2), start, start + 50 * HOUR)
    measured = Record(
        "measured", "ada", "", (), old.holding, start, start + 100 * HOUR, False, 100 * HOUR, 25 * HOUR
    )
    Store(str(hub.hub.folder / FILE_NAME)).write([old, measured])
    for user, count in ((busy, 2), (idle, 1), (silent, 1)):
        user.start({"gpu_count": count})
    late.wait(1, gpu_count=1)
    idle_uid = idle.pod["metadata"]["uid"]

    with chromium() as browser:
        page = log_in(browser, hub.url, "admin")
        requests, blocked = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on(
            "console", lambda message: "Content Security" in message.text and blocked.append(message.text)
        )
        page.clock.install()
        page.goto(f"{hub.url}/home")
        hubs_own = set(blocked)
        page.get_by_role("link", name="GPUs", exact=True).click()
        holders = page.locator("#gpu-holders tbody tr")
        expect(page.locator("#gpu-summary")).to_contain_text("simulated")
        expect(holders).to_contain_text(["it does not report"] * 3)

        busy.report(use="busy", utilization=0.9).raise_for_status()
        idle.report(use="idle", is_running=True).raise_for_status()
        page.clock.fast_forward(5000)
        expect(holders.first).to_contain_text("but a cell or a command is running")
        assert idle.report(use="idle", is_running=False).json()["stop_in"] > 3599
        page.clock.fast_forward(5000)
        expect(holders.locator("th")).to_have_text(["idle / lab", "silent", "busy"])
        expect(holders).to_contain_text([re.compile(r"Idle for \d+ \w+\s+stops in"), "Unknown", "Busy, 90%"])
        cells = page.locator("#gpu-stock td[data-label]").all()
        assert {cell.get_attribute("data-label"): cell.inner_text() for cell in cells} == {
            "Busy": "2", "Idle": "1", "Use unknown": "1", "Other namespaces": "1", "Hidden": "2",
            "Free": "0", "Total": "7",
        }  # fmt: skip
        expect(page.locator("#gpu-line tbody tr")).to_contain_text(re.compile(r"late\s+1 A100"))
        expect(page.locator("#gpu-hidden tbody tr")).to_contain_text(
            re.compile(r"away\s+It has the taint repair")
        )

        stop, dialog = page.get_by_role("button", name="Stop idle / lab"), page.get_by_role("dialog")
        stop.click()
        dialog.get_by_role("button", name="Cancel").click()
        expect(stop).to_be_focused()
        stop.click()
        expect(dialog).to_contain_text("Stop the server of idle / lab?")
        dialog.get_by_role("button", name="Stop server").click()
        expect(page.locator("#gpu-outcome")).to_contain_text(re.compile("has stopped|is stopping"))
        assert late.outcome() is None
        assert (idle.pod, bool(busy.pod), bool(silent.pod)) == (None, True, True)
        assert [url for url in requests if "/api/" in url] == [f"{hub.url}/api/gpu/servers/{idle_uid}"]

        expect(page.locator("#gpu-hours-total")).to_contain_text(
            "300 GPU-hours were held. Of the 200 whose use is known, 50.0 (25%) were used."
        )
        expect(page.locator("#gpu-hours")).to_contain_text("A <note>")
        expect(page.locator("#gpu-hours-by-user tbody tr").nth(1)).to_have_text(f"{MARKUP} 100 unknown")
        total_height = "bars => bars.reduce((sum, bar) => sum + bar.getBBox().height, 0)"
        used, unused, unknown = (
            page.locator(f".gpu-chart .gpu-{name}").evaluate_all(total_height)
            for name in ("busy", "idle", "unknown_use")
        )
        assert (round(unused / used, 2), round(unknown / used, 2)) == (3, 2)
        with page.expect_download() as download:
            page.get_by_role("link", name="by model").click()
        first = next(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))
        assert (first["model"], first["gpu_hours"]) == ("T4", "300")

        page.get_by_role("link", name="24 hours").click()
        expect(page.locator("#gpu-hours-table tbody tr")).to_have_count(24)
        expect(page.locator("#gpu-hours")).not_to_contain_text("T4")
        page.get_by_role("searchbox").fill("SIL")
        page.get_by_role("button", name="Find").click()
        expect(holders.locator("th")).to_have_text(["silent"])
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.context.clear_cookies()
        page.clock.fast_forward(5000)
        expect(page.locator("#gpu-stale")).to_contain_text("log in again")
        assert all(url.startswith((hub.url, "data:")) for url in requests)
        assert (page.errors, set(blocked) - hubs_own) == ([], set())


def test_rows_stay_current_under_a_selection_and_stop_never_ends_a_later_server(hub, cluster):
    cluster.add(a100(cards=4), node("cpu"))
    hub.catch_up()
    first, copied, named = hub.user("a-first"), hub.user("copied"), hub.user("named").named("lab")
    for user in (first, copied, named):
        user.start({"gpu_count": 1})
    with chromium() as browser:
        page = log_in(browser, hub.url, "admin")
        page.clock.install()
        page.goto(f"{hub.url}/gpu/admin")
        names, outcome = page.locator("#gpu-holders tbody th"), page.locator("#gpu-outcome")
        names.get_by_text("copied").dblclick()
        first.stop()
        eventually(lambda: page.clock.fast_forward(5000) or names.count() == 2)
        first.start({"gpu_count": 1})
        eventually(lambda: page.clock.fast_forward(5000) or names.count() == 3)
        assert page.evaluate("getSelection().toString().trim()") == "copied"

        # The server is replaced while the dialog is open: with a CPU server, and with another GPU server.
        for user, name, options in (
            (first, "a-first", {"gpu_count": 0}),
            (named, "named / lab", {"gpu_count": 1}),
        ):
            page.get_by_role("button", name=f"Stop {name}").click()
            user.stop()
            uid = user.start(options)["metadata"]["uid"]
            page.get_by_role("button", name="Stop server").dblclick()
            expect(outcome).to_have_text(f"That server of {name} had already ended, so nothing was stopped.")
            assert (user.pod["metadata"]["uid"], "deletionTimestamp" in user.pod["metadata"]) == (uid, False)
            expect(names).to_have_text(["copied", "named / lab"])
        assert page.errors == []


def test_long_lists_are_cut_and_say_so(hub, cluster):
    cluster.add(*(a100(f"away-{n}", taints=[f"repair={n}:NoSchedule"]) for n in range(51)))
    admin = hub.user("admin").log_in()
    eventually(lambda: "These are the first 50 of 51 reasons." in words(get(admin, "gpu/admin/now")))
    assert words(get(admin, "gpu/admin/now")).count("It has the taint") == 50


def test_a_hub_that_can_read_neither_the_cluster_nor_its_ledger(sandbox, cluster, tmp_path):
    cluster.add(a100(labels={"pool": "gpu"}))
    (ledger := tmp_path / "ledger.sqlite").write_text("This is no database.")
    pools = [{"model": "A100", "per_node": 4, "node_selector": {"pool": "gpu"}}]
    settings = {"pools": pools, "ledger_url": str(ledger), "idle": {"stop_after": "1s", "dry_run": True}}
    with running_hub(sandbox, BLIND_CONFIG.format(settings), rules=[]) as hub:
        admin = hub.user("admin").log_in()
        eventually(lambda: hub.metrics().get('watch_up{watch="servers"}') == 1)
        admin.start({"gpu_count": 1})

        def would_stop():
            admin.report(use="idle", is_running=False)
            return hub.metrics()["dry_run_reclaims_total"] == 1

        eventually(would_stop)
        text, found = words(get(admin)), hub.metrics()
        assert "dry run: would have stopped" in text
        assert "The hub cannot read the nodes" in text
        assert "A100 a pool can add more 0 1 0 unknown unknown unknown" in text
        assert "Hidden nodes Unknown." in text
        assert "There are no charts at the moment. The ledger at" in text
        assert found["ledger_writing"] == found['watch_up{watch="nodes"}'] == found["reclaims_total"] == 0
        unknown = (
            "free_gpus",
            "capacity_gpus",
            "foreign_gpus",
            "hidden_",
            'snapshot_age_seconds{watch="nodes"}',
        )
        assert not [key for key in found if key.startswith(unknown)]
        hub.stop_all()
