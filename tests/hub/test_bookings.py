"""A class that books GPUs, and a workshop that reserves them."""

import re
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from gpu_spawner.cli import main
from gpu_spawner.cluster.nodes import read_node
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.sandbox.objects import node
from tests.support.browser import chromium, log_in
from tests.support.cluster import eventually
from tests.support.hub import at_once, race
from tests.support.nodes import a100, t4, v100

# The site tolerates everything, and nothing but the reservation taints its GPU nodes.
CONFIG = """
c.KubeSpawner.tolerations = [{"operator": "Exists"}]
c.KubeSpawner.http_timeout = 120
c.GPUSpawner.gpu_config = {
    "reservations": [{"name": "workshop", "groups": ["presenters"], "taint": "reserved=workshop:NoSchedule"}],
    "limits": [{"groups": ["class"], "max_gpus": 0}],
    "warn_before": "1s",
    "max_wait": "24h",
}
gpu_spawner.configure(c)
"""
HOUR = 3600
SHARE = {"gpu_model": "T4", "gpu_mode": "shared"}


@pytest.fixture(autouse=True)
def no_booking_is_left(hub):
    yield
    hub.stop_all()
    for booking in bookings(hub):
        hub.api("DELETE", f"/gpu/bookings/{booking['name']}").raise_for_status()


def bookings(hub, *token):
    return hub.api("GET", "/gpu/bookings", *token).json()["bookings"]


def iso(at):
    return datetime.fromtimestamp(at, UTC).isoformat()


def book(hub, name, count, at, **keys):
    booking = {"name": name, "groups": ["class"], "gpu_model": "T4", "gpu_count": count}
    times = {"start": iso(at), "end": iso(at + HOUR)}
    return hub.api("POST", "/gpu/bookings", json=booking | times | keys)


def end_of(user):
    status = user.change(method="GET").json()
    return status["ends_at"], status["end_reason"]


def since_before_the_clocks_changed(start):
    """A weekly series of which one hour begins at `start`, and whose first had another offset from UTC."""

    def offsets(local):
        return {(local + timedelta(hours=hours)).utcoffset() for hours in (-3, 3)}

    return next(
        {
            "start": first.replace(tzinfo=None).isoformat(),
            "end": (first + timedelta(hours=1)).replace(tzinfo=None).isoformat(),
            "weekly_until": (local + timedelta(weeks=2)).date().isoformat(),
            "timezone": zone,
        }
        for zone in ("Europe/Berlin", "America/New_York")
        if len(offsets(local := datetime.fromtimestamp(start, ZoneInfo(zone)))) == 1
        for first in (local - timedelta(weeks=weeks) for weeks in range(1, 50))
        if offsets(first).isdisjoint(offsets(local))
    )


@pytest.mark.any_hub
def test_a_class_of_30_gets_the_shares_that_researchers_use_up_to_its_start(hub, cluster):
    cluster.add(t4(cards=3, replicas=10))
    hub.catch_up()
    students, researchers = [hub.user(groups=["class"]) for _ in range(30)], [hub.user() for _ in range(30)]
    began = time.time()
    assert race(researchers[:28], SHARE) == [None] * 28
    start = int(time.time() + max(8, time.time() - began))  # A slow machine gets more time.
    made = book(hub, "cs101", 30, start, **since_before_the_clocks_changed(start)).json()
    assert (made["next_start"], made["gpu_mode"], made["short_by"]) == (iso(start), "shared", 28)
    assert {each["user"] for each in made["in_the_way"]} == {user.name for user in researchers[:28]}
    assert hub.api("POST", "/gpu/bookings/cs101/make-way").json()["short_by"] == 0
    assert "Your group's next booking begins in" in students[0].refusal(SHARE)
    assert race(researchers[28:], SHARE) == [None] * 2

    hub.restart()
    for user in researchers[27:29]:
        assert end_of(user) == (iso(start), "booking") or time.time() >= start
    while (running := len(cluster.user_pods())) is not None and time.time() < start:
        assert running == 30
        time.sleep(0.5)
    assert race(students, SHARE) == [None] * 30
    print(f"The last student's server was ready {time.time() - start:.1f} s after the start.")
    assert cluster.user_pods().keys() == {user.name for user in students}
    assert end_of(students[0]) == (iso(start + HOUR), "booking_over")
    assert "was booked for a group" in researchers[0].log_in().form()
    students[0].stop()
    assert "booked for a group" in researchers[0].refusal(SHARE)
    assert [each["name"] for each in bookings(hub, students[0].token)] == ["cs101"]
    assert bookings(hub, researchers[0].token) == []


def test_a_refusal_says_what_would_fit_and_nobody_stops_for_a_booking_that_is_gone(hub, cluster):
    cluster.add(t4(cards=4), a100(cards=1, slices={"1g.5gb": 2, "3g.20gb": 1}))
    hub.catch_up()
    endless, timed, told, spared = (hub.user(), hub.user().named("lab"), hub.user(), hub.user())
    start = int(time.time()) + HOUR
    endless.start({"gpu_model": "T4"})
    timed.start({"gpu_model": "T4", "gpu_duration": "9h"})
    spared.start({"gpu_model": "T4"})
    own_end = end_of(timed)
    assert book(hub, "first", 3, start).json()["short_by"] == 2
    for keys, status, words in (
        ({"count": 2}, 409, "can use 4, which at that time they share with the booking first. 1 would fit."),
        (
            {"count": 5, "at": start + HOUR},
            400,
            "5 T4 GPUs cannot be booked. These groups can use 4. 4 would",
        ),
        ({"name": "First"}, 409, "There is a booking named 'First' already."),
        ({"at": start - 3 * HOUR}, 400, "That time has passed."),
        ({"gpu_model": "H100"}, 400, "The cluster has A100-SXM4-40GB slice 1g.5gb,"),
        ({"gpu_model": "A100"}, 400, "which you mean: A100-SXM4-40GB slice 1g.5gb or"),
        ({"groups": ["x" * 20_000]}, 413, "at most 16384 bytes"),
    ):
        answer = book(hub, **{"name": "second", "count": 1, "at": start} | keys)
        assert (answer.status_code, words in answer.json()["message"]) == (status, True), answer.text
    hub.sql("ALTER TABLE gpu_spawner_bookings RENAME TO away")
    failed = book(hub, "second", 1, start), hub.api("DELETE", "/gpu/bookings/first")
    hub.sql("ALTER TABLE away RENAME TO gpu_spawner_bookings")
    assert ([each.status_code for each in failed], len(bookings(hub))) == ([503, 503], 1)

    told.start({"gpu_model": "T4"})
    assert end_of(endless) == (None, None)
    in_the_way = hub.api("GET", "/gpu/bookings/first").json()["in_the_way"]
    agreed = [each["id"] for each in in_the_way if each["user"] != spared.name]
    assert hub.api("POST", "/gpu/bookings/first/make-way", json={"servers": agreed}).json()["short_by"] == 0
    users = endless, timed, told, spared
    assert list(map(end_of, users)) == [(iso(start), "booking")] * 3 + [(None, None)]
    assert book(hub, "later", 1, start + 20 * HOUR).json()["in_the_way"] == []
    assert hub.api("DELETE", "/gpu/bookings/first").status_code == 204
    expected = [(None, None), own_end, (None, None), (None, None)]
    assert list(map(end_of, users)) == expected

    assert book(hub, "again", 4, start).ok
    hub.api("POST", "/gpu/bookings/again/make-way", json={"servers": agreed[:1]})
    hub.restart()
    eventually(lambda: end_of(timed) == (iso(start), "booking"))
    assert hub.api("DELETE", "/gpu/bookings/again").status_code == 204
    assert list(map(end_of, users)) == expected


def test_an_admin_books_makes_way_extends_and_deletes_on_the_page(hub, cluster):
    cluster.add(t4(cards=2), v100(cards=1))
    hub.catch_up()
    ada, bob, cy = hub.user("ada"), hub.user("bob").named("lab"), hub.user("cy")
    ada.start({"gpu_model": "T4"})
    bob.start({"gpu_model": "V100", "gpu_duration": "3h"})
    cy.wait(1, gpu_model="V100", gpu_duration="1h")
    zone = ZoneInfo("Asia/Kolkata")
    day = datetime.now(zone) + timedelta(days=2)
    with chromium() as browser:
        page = log_in(browser, hub.url, "admin", timezone_id="Asia/Kolkata")
        page.clock.install()
        page.goto(f"{hub.url}/gpu/admin")
        ends = datetime.fromisoformat(end_of(bob)[0]).astimezone(zone)
        row = page.locator("#gpu-holders tr", has_text="bob")
        expect(row).to_contain_text(re.compile(f"3 hours\\s+ends .*{ends:%H:%M}"))
        expect(page.locator("#gpu-line")).to_contain_text("Starts by about")
        timetable = page.locator(".gpu-timetable", has_text="V100").locator("tbody tr")
        expect(timetable).to_contain_text(
            [re.compile(r"bob / lab\s+1\s+until"), re.compile(r"cy\s+1\s+starts by")]
        )

        page.get_by_text("Book GPUs for a group").press("Enter")
        form, dialog = page.locator("#gpu-book-form"), page.get_by_role("dialog")
        fields = {"Name": "cs 101", "Groups": "class, <b>", "How many": "3", "Start": f"{day:%F}T10:00"}
        for label, value in (fields | {"End": f"{day:%F}T12:00"}).items():
            form.get_by_label(label).fill(value)
        form.get_by_label("Kind of GPU").select_option(label="T4")
        cluster.add(a100())
        eventually(lambda: page.clock.fast_forward(5000) or "A100" in form.inner_text())
        expect(form.get_by_label("End")).to_be_focused()
        form.get_by_role("button", name="Book").click()
        expect(form).to_contain_text("3 T4 GPUs cannot be booked. These groups can use 2. 2 would fit.")
        form.get_by_label("How many").fill("2")
        page.keyboard.press("Enter")
        expect(dialog).to_contain_text("ada: 1 GPU, no end time. Would stop")
        page.keyboard.press("Escape")
        listed = page.locator("#gpu-booking-list tbody tr")
        expect(listed).to_contain_text(
            re.compile(r"No members yet: .*<b>.*10:00 to 12:00\s+Lacks 1 GPU", re.S)
        )
        start = day.replace(hour=10, minute=0, second=0, microsecond=0).timestamp()
        assert (bookings(hub)[0]["next_start"], end_of(ada)) == (iso(start), (None, None))
        bar = page.locator("rect.gpu-booked")
        assert (bar.get_attribute("x"), bar.get_attribute("width")) == ("34.52%", "1.19%")

        page.get_by_role("button", name="Make way for cs 101").click()
        dialog.get_by_role("button", name="Stop 1 server for it").click()
        expect(listed).to_contain_text(re.compile(r"Can be met\s+It will stop 1 server."))
        assert end_of(ada) == (iso(start), "booking")
        page.get_by_role("button", name="Extend bob / lab").click()
        dialog.get_by_role("textbox").fill("7h")
        page.keyboard.press("Enter")
        expect(row).to_contain_text("7 hours")
        page.set_viewport_size({"width": 340, "height": 700})
        page.get_by_text("The chart as a table").click()
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        page.get_by_role("button", name="Delete cs 101").click()
        dialog.get_by_role("button", name="Delete booking").click()
        expect(page.locator("#gpu-booking-list")).to_have_text("Nothing is booked.")
        expect(page.locator("#gpu-bookings-heading")).to_be_focused()
        assert (end_of(ada), page.errors) == ((None, None), [])


def test_presenters_get_the_reserved_a100s_and_fifty_attendees_cannot_reach_them(hub, cluster):
    def reserve(*arguments):
        kubeconfig = str(cluster.sandbox.control_plane.kubeconfig)
        result = CliRunner().invoke(main, ["reserve", "workshop", *arguments, "--kubeconfig", kubeconfig])
        assert result.exit_code == 0, result.output
        hub.catch_up()

    a100s = [a100(f"a100-{i}", 1, taints=[]) for i in range(4)]
    cluster.add(*a100s, v100(cards=4, taints=[]), node("cpu", {"pods": 20}))
    reserve("--model", "A100", "--gpus", "3", "--yes")
    reserved = ["a100-0", "a100-1", "a100-2"]
    presenters, attendees = (
        [hub.user(groups=["presenters"]) for _ in range(3)],
        [hub.user() for _ in range(50)],
    )
    hub.expect_free({"A100-SXM4-40GB": 1, "V100-SXM2-16GB": 4}, attendees[0].token)
    hub.expect_free({"A100-SXM4-40GB": 4, "V100-SXM2-16GB": 4}, presenters[0].token)

    def start(user):
        return user.ask({"gpu_count": int(user in presenters)}) or user.outcome()

    assert at_once(start, attendees + presenters) == [None] * 53
    pods = cluster.user_pods()
    assert sorted(pods[user.name]["spec"]["nodeName"] for user in presenters) == reserved
    nodes = [read_node(cluster.api.get(f"/api/v1/nodes/{name}"), {}) for name in reserved]
    for user in attendees:
        assert not any(map(read_demand(pods[user.name]["spec"]).may_run_on, nodes))

    presenters[0].stop()
    reserve("--release")
    hub.expect_free({"A100-SXM4-40GB": 2, "V100-SXM2-16GB": 4}, attendees[0].token)
