"""Durations, turns, bookings, loans and accounts, as a user in India meets them in Chromium."""

import json
import re
import time
from datetime import UTC, datetime
from math import ceil
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from tests.support.browser import log_in, offer, pick
from tests.support.nodes import a100, t4, v100

pytestmark = pytest.mark.any_hub

CONFIG = """
own = {"extra_resource_limits": {"nvidia.com/gpu": "2"}, "node_selector": {"pair": "yes"}}
c.KubeSpawner.profile_list = [
    {"display_name": "Plain"}, {"display_name": "Pair", "kubespawner_override": own}
]
c.GPUSpawner.gpu_config = {
    "max_wait": "9h",
    "accounts": {"<b>course": {}, "vision": {}},
    "reservations": [{"name": "lab", "groups": ["lab"], "node_selector": {"owner": "lab"}, "lend": True}],
    "limits": [
        {"max_duration": "8h", "default_duration": "2h"},
        {"groups": "<b>course", "max_gpus": 1, "models": "T4"},
        {"groups": "class", "max_gpus": 0},
    ],
}
gpu_spawner.configure(c)
"""
ZONE, HOUR = "Asia/Kolkata", 3600


@pytest.fixture
def open_form(browser, hub, cluster):
    cluster.add(
        node("cpu"),
        a100(cards=2, labels={"pair": "yes"}),
        t4(replicas=2),
        v100(cards=1, labels={"owner": "lab"}),
    )
    hub.catch_up()
    pages = []

    def open_form(*groups):
        user = hub.user(groups=groups)
        pages.append(log_in(browser, hub.url, user.name, timezone_id=ZONE, locale="en-GB"))
        return user, pages[-1]

    yield open_form
    errors = [error for page in pages for error in page.errors]
    for page in pages:
        page.context.close()
    assert errors == []


def local(iso, rounding=int):
    minute = rounding(datetime.fromisoformat(iso).timestamp() / 60)
    return datetime.fromtimestamp(minute * 60, ZoneInfo(ZONE)).strftime("%H:%M")


def status(user):
    return user.change(method="GET").json()


def click_start(page):
    page.get_by_role("button", name="Start").click()


def lease_after_start(page, user):
    click_start(page)
    page.wait_for_url("**/user/**")  # or else that redirect would cut the next navigation short
    return json.loads(user.pod["metadata"]["annotations"]["gpu-spawner/lease"])


def test_a_short_request_goes_first_and_the_waiter_is_told_their_turn(open_form, hub):
    holder = hub.user()
    holder.start({"gpu_model": "a100", "gpu_duration": "90m"})
    assert status(holder)["ends_at"]
    waiter, page = open_form()
    expect(page.get_by_label("For how long?")).to_be_hidden()
    pick(page, "A100", count=2)
    expect(page.locator("#gpu-outlook")).to_contain_text("Your turn would come by about")
    promised = page.locator("#gpu-outlook time").inner_text()
    page.get_by_label("Wait on the next page").check()
    click_start(page)
    expect(page.locator("#progress-message")).to_contain_text(f"Your turn comes by about {promised}.")
    assert promised.startswith(local(waiter.hear("number 1 in line")["gpu_estimated_start"], ceil))

    user, page = open_form()
    page.get_by_role("radio", name="Pair", exact=True).check()
    expect(page.locator("#gpu-outlook")).to_contain_text("Your turn would come by about")
    expect(page.get_by_label("Wait on the next page")).to_be_checked()
    page.get_by_role("radio", name="Plain", exact=True).check()
    expect(offer(page, "A100")).to_have_accessible_description(re.compile("Free now for up to 1 hour 2"))
    pick(page, "A100")
    expect(page.get_by_role("status")).to_have_text("Choose a shorter time, or wait.")
    page.get_by_label("For how long?").select_option("1 hour")
    expect(page.locator("#gpu-outlook")).to_have_text("Your server will be stopped 1 hour after it is ready.")
    expect(page.get_by_role("group", name="How to wait")).to_be_hidden()
    assert lease_after_start(page, user)["seconds"] == HOUR
    page.goto(f"{hub.url}/home")
    expect(page.locator("#gpu-home")).to_contain_text(f"will be stopped at {local(status(user)['ends_at'])}")

    page.get_by_role("button", name="Extend").click()
    dialog, before = page.get_by_role("dialog"), status(user)["ends_at"]
    for minutes, answer in (
        ("", "Someone in line is waiting for your GPUs. You can have up to 1 hour 2"),
        ("0", "That adds no time."),
        ("600", "You asked for 10 hours, but your limit is 8 hours"),
        ("10", "That adds no time."),
    ):
        dialog.get_by_label("minutes").fill(minutes)
        dialog.get_by_label("minutes").press("Enter")
        expect(dialog.get_by_role("alert")).to_contain_text(answer)
    assert status(user)["ends_at"] == before
    dialog.get_by_label("hours").fill("1")
    dialog.get_by_role("button", name="Extend").click()
    expect(dialog).to_be_hidden()
    assert status(user)["ends_at"] > before
    expect(page.locator("#gpu-home")).to_contain_text(f"will be stopped at {local(status(user)['ends_at'])}")


def test_a_member_gets_the_booked_gpus_and_the_change_page_names_the_end(open_form, hub):
    start, end = (datetime.fromtimestamp(time.time() + each, UTC).isoformat() for each in (0, HOUR))
    booking = {"name": "class", "groups": ["class"], "gpu_model": "T4", "gpu_count": 2}
    hub.api("POST", "/gpu/bookings", json=booking | {"start": start, "end": end}).raise_for_status()
    try:
        assert "2 booked for a group until" in hub.user().log_in().form()
        user, page = open_form("class")
        expect(page.locator("[data-offer]")).to_contain_text([f"Booked for your group until {local(end)}"])
        expect(page.locator("[data-free]")).to_have_text(["2 of 2 free"])
        pick(page, "T4")
        stop = re.compile(f"will be stopped at {local(end)}.*, when your group's booking ends")
        expect(page.locator("#gpu-outlook")).to_contain_text(stop)
        expect(page.get_by_label("For how long?")).to_be_hidden()
        assert lease_after_start(page, user)["booked_until"]
        page.goto(f"{hub.url}/gpu/change")
        expect(page.locator("#gpu-change-end")).to_contain_text(stop)
        expect(page.locator("#gpu-models :checked")).to_have_count(0)  # One click must not give it back.
    finally:
        hub.api("DELETE", "/gpu/bookings/class").raise_for_status()


def test_a_borrower_has_to_agree_and_the_owner_is_told_when_they_start(open_form, hub):
    borrower, theirs = open_form()
    agreement = theirs.get_by_label("Borrow another group's GPU")
    pick(theirs, "A100")
    expect(agreement).to_be_hidden()
    pick(theirs, "V100")
    expect(theirs.get_by_role("status")).to_have_text("To have this, agree to borrow it.")
    assert not theirs.evaluate("document.getElementById('spawn_form').checkValidity()")
    agreement.check()
    assert lease_after_start(theirs, borrower)["borrowed_at"]
    theirs.goto(f"{hub.url}/gpu/change?gpu_model=v100&gpu_borrow=true")
    expect(agreement).not_to_be_checked()

    owner, page = open_form("lab")
    pick(page, "V100")
    expect(page.locator("#gpu-outlook")).to_contain_text("taken back for you within 10 minutes")
    click_start(page)
    expect(page.locator("#progress-message")).to_contain_text("are being taken back")
    at = owner.hear("taken back")["gpu_estimated_start"]
    expect(page.locator("#progress-message")).to_contain_text("Your turn comes by about")
    theirs.goto(f"{hub.url}/home")
    expect(theirs.locator("#gpu-home")).to_contain_text(f"It will lose its GPUs at {local(at)}")


def test_the_list_follows_the_account_and_a_change_keeps_it(open_form, hub):
    user, page = open_form("<b>course", "vision")
    outlook = page.locator("#gpu-outlook")
    pick(page, "A100")
    expect(outlook).to_contain_text("It counts for the account vision.")
    pick(page, "T4")
    expect(outlook).to_contain_text("It counts for the account <b>course.")
    expect(page.locator("#gpu-account-limits")).to_have_text("<b>course: Your limit is 1 GPU at a time.")
    page.get_by_label("Account").select_option("<b>course")
    expect(page.locator("[data-offer]")).to_have_count(1)
    page.get_by_label("Account").select_option("vision")
    assert lease_after_start(page, user)["account"] == "vision"
    page.goto(f"{hub.url}/gpu/change")
    expect(page.get_by_label("Account")).to_have_value("vision")


def test_a_model_under_maintenance_can_be_awaited_and_its_turn_names_the_end(open_form, hub, cluster):
    cluster.api.patch("/api/v1/nodes/a100", {"spec": {"unschedulable": True}})
    user, page = open_form()
    expect(offer(page, "A100")).to_have_accessible_description(re.compile("cordoned for maintenance"))
    pick(page, "A100", wait="background")
    page.get_by_label("For how long?").select_option("4 hours")
    click_start(page)
    page.wait_for_url("**/user/**")
    assert user.expect_change("waiting")["estimated_start"] is None
    cluster.api.patch("/api/v1/nodes/a100", {"spec": {"unschedulable": False}})
    user.expect_change("held")
    page.goto(f"{hub.url}/gpu/change")
    expect(page.locator("#gpu-change-held")).to_contain_text("will be stopped 4 hours after it is ready")
