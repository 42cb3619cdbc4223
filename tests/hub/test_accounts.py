"""A hub that groups pay for: the bill, budgets across a restart, and what admins and users see of them."""

import csv
import re
import signal
import time
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from gpu_spawner.store.location import FILE_NAME
from gpu_spawner.usage.period import month_start
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.rules import HOUR, Holding, Record
from tests.support.browser import chromium, log_in
from tests.support.cluster import eventually
from tests.support.nodes import a100, t4, v100

CONFIG = """
import pathlib
from gpu_spawner.admin import history
history.PATIENCE_SECONDS = 600
policy = "default-src 'self'; img-src 'self' data:"
c.JupyterHub.tornado_settings["headers"] = {"Content-Security-Policy": policy}
price = {"price_per_hour": 9 if pathlib.Path("dearer").exists() else 3}
c.GPUSpawner.gpu_config = {
    "accounts": {"<b>cs101": {}, "vision": {"budget_per_month": 100000}, "spent": {"budget_per_month": 50}},
    "models": {"A100": price, "V100": price},
    "limits": [
        {"groups": "<b>cs101", "max_gpus": 1, "models": "T4", "gpu_hours_per_week": 500},
        {"groups": "vision", "max_gpus": 4, "group_max_gpus": 6, "max_duration": "90m"},
    ],
}
gpu_spawner.configure(c)
"""
COURSE = "<b>cs101"


def held(user, start, hours, account, price):
    holding = Holding("A100", "exclusive", None, 1, hours * HOUR)
    return Record(f"{user}-{account}", user, "", (), holding, start, start + 1, account=account, price=price)


def me(hub, user):
    return hub.api("GET", "/gpu/me", user.token).json()


def test_one_account_pays_at_the_price_of_the_start_and_the_pages_show_it(hub, cluster):
    cluster.add(a100(cards=2), t4(), v100(), node("cpu"))
    hub.catch_up()
    store, first = Store(str(hub.hub.folder / FILE_NAME)), month_start(time.time())
    ada, poor = hub.user("ada", groups=[COURSE, "vision"]), hub.user(groups=["spent"])
    ada.named("big").start({"gpu_model": "a100", "gpu_count": 2})
    ada.named("small").start({"gpu_model": "t4"})
    poor.start({"gpu_model": "v100"})
    eventually(lambda: len(store.read()) == 3)

    hub.hub.process.signal(signal.SIGKILL)
    hub.hub.process.popen.wait()
    store.add(
        [
            held("josé", first - 1, 10, "vision", 1.5),
            held("ada", first - 9, 4, COURSE, 0.25),
            held("ada", first - 9, 2, None, None),
            held("gone", first, 25, "spent", 2),
        ]
    )
    (hub.hub.folder / "dearer").touch()
    hub.hub.start("/")
    eventually(lambda: not poor.pod)
    hub.finish_stops()
    assert "budget for that month was spent" in poor.log_in().form()
    assert "The account spent has spent all of its budget of 50.00" in poor.refusal({"gpu_count": 1})
    hub.catch_up()
    ada.named("next").wait(1, gpu_model="a100")

    report = hub.api("GET", "/gpu/usage", ada.token, params={"by": "account", "since": "1h"}).json()
    rows = {row["account"]: row for row in report["accounts"] if row["account"]}
    assert (rows["vision"]["cost"], rows[COURSE]["cost"]) == (
        pytest.approx(3 * rows["vision"]["gpu_hours"], abs=1e-5),
        None,
    )
    facts = me(hub, ada)
    course, vision = facts["limits"]
    assert (course["account"], course["gpus_held"], course["set_for"]["models"]) == (COURSE, 1, COURSE)
    assert vision["group_caps"] == [{"group": "vision", "max_gpus": 6, "gpus_held": 3}]
    assert 99_990 < vision["budget_left"] < 100_000
    big, waiting, _ = facts["servers"]
    assert (big["account"], big["end_reason"], waiting["place"]) == ("vision", "time_limit", 1)
    assert me(hub, poor)["limits"][0]["budget_left"] == 0
    assert hub.api("GET", "/gpu/me").status_code == 403

    with chromium() as browser:
        page = log_in(browser, hub.url, "ada", timezone_id="Asia/Kolkata", locale="en-GB")
        page.get_by_role("link", name="My GPUs").click()
        ends = datetime.fromisoformat(big["ends_at"]).astimezone(ZoneInfo("Asia/Kolkata"))
        servers = page.locator("#gpu-me-servers li")
        expect(servers.first).to_contain_text("2 A100-SXM4-40GB GPUs, paid for by vision.")
        expect(servers.first).to_contain_text(re.compile(f"Ends at {ends:%H:%M}.*, when its time is up"))
        expect(servers.nth(1)).to_contain_text("Number 1 in line. Your turn comes by about")
        expect(page.locator("#gpu-me-limits")).to_contain_text(f"Only T4. Set for your group {COURSE}.")
        expect(page.locator("#gpu-me-limits")).to_contain_text("Up to 1 hour 30 minutes at a time.")
        expect(page.locator("#gpu-me-last-month tfoot")).to_have_text("Total 6.00 unknown 1.00")
        assert page.errors == []

        page = log_in(browser, hub.url, "admin")
        page.goto(f"{hub.url}/gpu/admin")
        holders = page.locator("#gpu-holders")
        expect(holders.get_by_role("row", name="ada / small")).to_contain_text(f"paid for by {COURSE}")
        page.get_by_role("link", name="Last month").click()
        expect(page.locator("#gpu-bill :is(tbody, tfoot) tr")).to_have_text(
            [
                "vision 10.0 15.00 100,000.00",
                f"{COURSE} 4.0 1.00",
                "No account 2.0 no price",
                "Total 16.0 16.00",
            ]
        )
        last_day = time.strftime("%Y-%m-%d", time.gmtime(first - 1))
        page.get_by_label("From", exact=True).fill(last_day)
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#gpu-hours-table tbody tr")).to_have_count(24)
        with page.expect_download() as download:
            page.get_by_role("link", name="by account and user").click()
        assert (
            download.value.suggested_filename == f"gpu-usage-by-account-and-user-{last_day}-to-{last_day}.csv"
        )
        mark, text = re.match("(?s)(.)(.*)", Path(download.value.path()).read_text("utf-8")).groups()
        bill = [(row["account"], row["user"], row["cost"]) for row in csv.DictReader(text.splitlines())]
        assert (mark, bill) == ("\ufeff", [("vision", "josé", "15"), (COURSE, "ada", "1"), ("", "ada", "")])
