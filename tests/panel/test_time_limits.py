"""End times and start times, under a scripted hub. tests/hub/test_lab_change.py has a real one."""

import re
from datetime import UTC, datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect

from tests.panel.documents import edit, finish_saving
from tests.panel.jupyter import Tab, button, toast

HOUR = 3600
# The browser is where it is about noon, so that no test runs into midnight.
OFFSET = 12 - datetime.now(UTC).hour


@pytest.fixture(scope="module")
def lab(browser, server):
    with Tab(browser, server, timezone_id=f"Etc/GMT{-OFFSET:+}", locale="en-GB") as tab:
        tab.show()
        yield tab


@pytest.fixture
def tab(lab, hub):
    yield lab
    hub.reset()
    expect(lab.countdown.or_(lab.time_left)).to_have_count(0)


def choose(tab, hours, minutes):
    tab.dialog.get_by_label("hours").fill(str(hours))
    tab.dialog.get_by_label("minutes").fill(str(minutes))
    button(tab.dialog, "Extend").click()


def test_a_waiter_sees_a_start_time_only_where_the_hub_has_one(tab, hub, server):
    expect(tab.panel.get_by_role("link", name="My GPUs")).to_have_attribute("href", f"{hub.url}/hub/gpu/me")
    today = datetime.now(timezone(timedelta(hours=OFFSET))).replace(hour=16, minute=29, second=1)
    tomorrow, far = today + timedelta(days=1), today + timedelta(days=7)
    hub.tell("waiting", 2)
    server.api("gpu-spawner/api/change")
    for start, words in (
        (today, "16:30"),
        (tomorrow, f"{tomorrow:%a} 16:30"),
        (far, rf"{far:%a},? {far.day} {far:%b}t? 16:30"),
    ):
        hub.tell("waiting", 2, start=start.astimezone(UTC))
        expect(tab.offers).to_contain_text(re.compile(f"Number 2 in line for a GPU · by about {words}"))
        expect(tab.panel).to_contain_text(re.compile(f"Your turn comes by about {words}"))
    hub.tell("waiting", 1)
    expect(tab.offers).to_have_text("Number 1 in line for a GPULeave the line")
    expect(tab.panel).not_to_contain_text("by about")


def test_an_end_on_the_hour_is_not_named_a_minute_early(tab, hub):
    now = datetime.now(timezone(timedelta(hours=OFFSET)))
    hub.end((now.replace(hour=17, minute=0, second=0, microsecond=0) - now).total_seconds() - 0.5, "booking")
    expect(tab.panel).to_contain_text("Your server runs until 17:00,")


def test_each_reason_has_its_words_and_extend_only_where_it_can_help(tab, hub):
    for reason, early, late, can_extend in (
        ("booking", "is booked for others.", "This GPU is booked", True),
        ("booking_over", "your group's booking ends.", "booking is ending", False),
        ("owner", "goes back to its owners.", "owners need it back", False),
        ("waiter", "someone else's turn.", "It is someone else's turn", True),
        ("hours", "GPU hours are used up.", "hours for this week", False),
        ("budget", "budget is used up.", "This month's budget", False),
        ("something new", "Your server runs until", "The hub is taking your GPU back", False),
    ):
        hub.end(2 * HOUR, reason)
        expect(tab.panel).to_contain_text(early)
        expect(tab.time_left).to_have_text("2 h leftExtend…" if can_extend else "2 h left")
        hub.end(500, reason)
        # JupyterLab would cut off one that is too long.
        expect(toast(tab, late)).to_contain_text("lose their variables.")
        for place in (toast(tab, late), tab.countdown):
            expect(place.locator("button", has_text="Extend")).to_have_count(int(can_extend))
        expect(tab.panel).not_to_contain_text("Keep my GPU")


def test_time_is_extended_for_every_tab_though_the_browsers_clock_is_wrong(browser, tab, hub, server):
    tab.page.evaluate("{ const {now} = Date; Date.now = () => now() + 3 * 3600_000; }")
    hub.end(80 * 60)
    for place in (tab.time_left, tab.panel):
        expect(place).to_contain_text("1 h 20 min left")

    button(tab.time_left, "Extend…").click()
    expect(tab.dialog).to_contain_text("You can ask for up to 4 h.")
    expect(tab.dialog.get_by_label("hours")).to_have_value("2")
    choose(tab, 0, 0)
    expect(tab.dialog).to_contain_text("Say for how long")
    choose(tab, 1, 0)
    expect(tab.dialog).to_contain_text("That adds no time")
    choose(tab, 2, 30)
    expect(tab.time_left).to_contain_text("2 h 30 min left")
    expect(toast(tab, "Extended until")).to_be_visible()
    assert hub.extensions == [{"gpu_duration": "3600s"}, {"gpu_duration": "9000s"}]

    (file := server.home / "thesis.txt").touch()
    with Tab(browser, server, "edit/thesis.txt", beside=tab) as second:
        second.show()
        edit(second, file.name, "mine")
        hub.end(500)
        expect(tab.countdown).to_contain_text(re.compile(r"Server stops in [78]:\d\d"))
        tab.until(lambda: file.read_text() == "mine")
        button(toast(second, "Your time with this GPU is running out."), "Extend").click()
        for place in (tab.time_left, second.panel):
            expect(place).to_contain_text("2 h left")
        expect(toast(tab, "Your server stops")).to_have_count(0)
        assert hub.extensions[2:] == [{}]
        finish_saving(second)

    hub.end(500)
    hub.refusal = "Someone <b>waits</b>. Up to 45 minutes would work."
    button(tab.countdown, "Extend").click()
    expect(tab.dialog.get_by_role("alert")).to_have_text(hub.refusal)
    hub.refusal = None
    choose(tab, 0, 45)
    expect(tab.time_left).to_contain_text("45 min left")
    expect(tab.dialog).to_have_count(0)
