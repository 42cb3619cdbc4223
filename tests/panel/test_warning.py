"""The warning before a stop. The hub's answers are scripted here; tests/hub/test_idle.py has a real hub."""

import re

import pytest
from playwright.sync_api import expect

from tests.panel.documents import edit, finish_saving, first_cell, write_notebook
from tests.panel.jupyter import Tab, toast

COUNTDOWN = re.compile(r"Server stops in \d+:\d\d")


@pytest.fixture(scope="module")
def second(browser, lab, server):
    """Jupyter Notebook's editor, in another tab of the same browser."""
    (server.home / "both.txt").write_text("old")
    with Tab(browser, server, "edit/both.txt", beside=lab) as tab:
        yield tab


@pytest.fixture
def tab(lab, hub):
    yield lab
    hub.stop_at, hub.is_failing = None, False
    lab.set_hidden(False)
    expect(lab.countdown).to_have_count(0)
    expect(toast(lab, "Your server")).to_have_count(0)  # It takes a moment to fade.
    finish_saving(lab)  # JupyterLab shows an error for a document that is closed while it is being saved.
    lab.close_documents()


def test_it_shows_in_three_places_and_each_can_keep_the_gpu_for_every_tab(tab, second, hub):
    places = [toast(tab, "Your GPU is idle. Your server stops at"), tab.countdown, tab.panel]
    for place in places:
        hub.warn()
        expect(tab.countdown).to_contain_text(COUNTDOWN)
        expect(tab.panel.get_by_role("timer")).to_have_text(COUNTDOWN)
        expect(toast(second, "Your server stops at")).to_be_visible()
        place.get_by_role("button", name="Keep my GPU").click()
        for each in (tab, second):
            expect(toast(each, "Your server stops")).to_have_count(0)
        expect(tab.panel.get_by_role("timer")).to_have_count(0)
        assert hub.stop_at is None


def test_another_dialog_does_not_hide_it(tab, hub):
    tab.page.evaluate("void jupyterapp.commands.execute('help:about')")
    expect(tab.dialog).to_be_visible()
    hub.warn()
    toast(tab, "Your server stops").get_by_role("button", name="Keep my GPU").click()
    tab.until(lambda: hub.stop_at is None)
    tab.dialog.get_by_role("button").last.click()
    expect(tab.dialog).to_have_count(0)


def test_a_closed_notification_returns_for_the_last_minute_and_for_the_next_warning(tab, hub):
    for seconds, words in ((3000, "stops at"), (60, "stops within a minute"), (3000, "stops at")):
        hub.warn(seconds)
        toast(tab, words).get_by_title("Hide notification").click()
        before = tab.countdown.inner_text()
        expect(tab.countdown).not_to_have_text(before, use_inner_text=True)
        expect(toast(tab, words)).to_have_count(0)


def test_it_leaves_the_keyboard_alone_and_typing_keeps_the_gpu(tab, hub, server):
    (server.home / "essay.txt").touch()
    tab.run("docmanager:open", path="essay.txt")
    (editor := tab.page.locator(".jp-FileEditor .cm-content")).click()
    hub.warn()
    expect(toast(tab, "Your server stops")).to_be_visible()
    tab.page.keyboard.type("still here")
    expect(editor).to_have_text("still here")
    expect(tab.countdown).to_have_count(0)
    assert hub.stop_at is None


def test_a_reason_that_the_page_does_not_know_is_counted_down_with_no_false_remedy(tab, hub):
    hub.warn(reason="something new")
    expect(toast(tab, "The hub is taking your GPU back. Your server stops at")).to_be_visible()
    expect(tab.countdown).to_have_text(COUNTDOWN)
    expect(tab.page.get_by_role("button", name="Keep my GPU")).to_have_count(0)


def test_a_request_to_keep_that_the_hub_missed_is_repeated(tab, hub):
    hub.warn()
    expect(tab.countdown).to_be_visible()
    hub.is_failing = True
    tab.run("gpu-spawner:keep")
    expect(toast(tab, "could not be asked")).to_be_visible()
    hub.is_failing = False
    tab.until(lambda: hub.stop_at is None)


def test_what_cannot_be_saved_is_copied_and_no_file_is_lost(tab, hub, server):
    (folder := server.home / "work").mkdir()
    (gone := folder / "gone").mkdir()
    for path in (folder / "plain.txt", gone / "orphan.txt"):
        path.write_text("old")
    write_notebook(folder / "changed.ipynb", "old")
    (folder / "changed-unsaved.ipynb").write_text("from last week")
    for path in ("work/plain.txt", "work/changed.ipynb"):
        edit(tab, path, "mine")
    write_notebook(folder / "changed.ipynb", "theirs")

    hub.warn()
    told = "could not be saved. Your changes are in work/changed-unsaved-2.ipynb."
    expect(toast(tab, told)).to_be_visible()
    expect(tab.panel).to_contain_text(told)
    expect(tab.panel).not_to_contain_text("are saved")
    expect(tab.dialog).to_have_count(0)
    tab.until(lambda: (folder / "plain.txt").read_text() == "mine")
    assert first_cell(folder / "changed.ipynb") == "theirs"
    assert first_cell(folder / "changed-unsaved-2.ipynb") == "mine"
    assert (folder / "changed-unsaved.ipynb").read_text() == "from last week"

    edit(tab, "work/changed.ipynb", "later")
    tab.until(lambda: "later" in (folder / "changed-unsaved-2.ipynb").read_text())
    assert len(list(folder.glob("*.ipynb"))) == 3

    hub.stop_at = None
    expect(tab.countdown).to_have_count(0)
    edit(tab, "work/gone/orphan.txt", "mine")
    # JupyterLab makes a checkpoint in that folder first, and readies the session last.
    tab.page.wait_for_function("jupyterapp.shell.currentWidget.context?.sessionContext.isReady")
    gone.rename(folder / "moved")
    hub.warn()
    expect(toast(tab, "Your changes are in orphan-unsaved.txt.")).to_be_visible()
    assert (server.home / "orphan-unsaved.txt").read_text() == "mine"
    tab.dialog.filter(has_text="File Save Error").get_by_role("button").last.click()
    expect(tab.dialog).to_have_count(0)


def test_a_save_that_waits_for_an_answer_gets_a_copy_whose_long_name_can_be_read(tab, hub, server):
    stem = f"{'a-long-name-' * 6}2"
    (file := server.home / f"{stem}.txt").write_text("old")
    edit(tab, file.name, "mine")
    file.write_text("theirs")
    # As JupyterLab's autosave does, long before a warning.
    tab.page.evaluate("void jupyterapp.shell.currentWidget.context.save().catch(() => null)")
    expect(tab.dialog).to_contain_text("File Changed")
    hub.warn()
    told = toast(tab, re.compile(r"name-2\.txt could not be saved\. .*name-2-unsaved\.txt\."))
    expect(told.get_by_role("button", name="Open the copy")).to_be_visible()
    assert (file.read_text(), (server.home / f"{stem}-unsaved.txt").read_text()) == ("theirs", "mine")
    tab.dialog.get_by_role("button", name="Cancel").click()
    expect(tab.dialog).to_have_count(0)


def test_a_document_that_is_discarded_before_its_turn_is_neither_saved_nor_copied(tab, hub, server):
    (server.home / "discarded.txt").write_text("old")
    edit(tab, "discarded.txt", "mine")
    held = []
    tab.page.route("**/api/contents/discarded.txt?*", lambda route: held.append(route), times=1)
    hub.warn()
    tab.until(lambda: held)
    tab.close_documents()
    held[0].fallback()
    finish_saving(tab)
    assert [path.read_text() for path in server.home.glob("discarded*")] == ["old"]
    expect(tab.dialog).to_have_count(0)


def test_changes_that_cannot_be_written_anywhere_are_not_called_saved(tab, hub, server):
    (server.home / "full.txt").write_text("old")
    edit(tab, "full.txt", "mine")
    (server.home / "full.txt").write_text("theirs")

    is_full = True  # Removing the route would cut off a request that it is handling.

    def as_if_full(route):
        if not is_full or route.request.method != "PUT":
            return route.fallback()
        route.fetch()  # A full disk leaves a part of the file behind.
        return route.fulfill(status=507)

    tab.page.route("**/api/contents/**", as_if_full)
    hub.warn()
    expect(toast(tab, "full.txt could not be saved or copied. Keep this tab open")).to_be_visible()
    expect(tab.panel).to_contain_text("Its changes are only in this tab.")
    is_full = False
    expect(toast(tab, "Your changes are in full-unsaved.txt.")).to_be_visible()
    expect(toast(tab, "Keep this tab open")).to_have_count(0)
    assert not list(server.home.glob("*~"))

    tab.page.route("**/api/contents/**", lambda route: route.fulfill(status=424))  # as once it has stopped
    for _ in range(2):  # by the second, the first round of saving has ended
        tab.page.wait_for_event("response", lambda answer: "unsaved" in answer.url and answer.status == 424)
    expect(tab.panel).to_contain_text("Your changes are in full-unsaved.txt.")
    tab.page.unroute("**/api/contents/**")


def test_two_tabs_with_one_file_both_keep_their_changes(tab, second, hub, server):
    edit(tab, "both.txt", "from the first")
    edit(second, "both.txt", "from the second")
    hub.warn()
    tab.until(
        lambda: (
            {path.read_text() for path in server.home.glob("both*")} == {"from the first", "from the second"}
        )
    )


# The tests that stop the server come last, because JupyterLab may then put up a dialog of its own.


def test_a_hidden_tab_reconnects_hears_and_saves(tab, hub, server):
    (server.home / "hidden.txt").write_text("old")
    edit(tab, "hidden.txt", "mine")
    tab.set_hidden(True)
    server.stop()
    server.start()
    hub.warn()
    expect(tab.page).to_have_title(re.compile(r"^⚠ Server stops at \d+:\d\d"))
    tab.until(lambda: (server.home / "hidden.txt").read_text() == "mine")
    hub.stop_at = None
    expect(tab.page).not_to_have_title(re.compile("⚠"))


def test_a_tab_says_that_its_server_has_stopped_and_hears_the_next_servers_warning(tab, hub, server):
    (server.home / "left.txt").write_text("old")
    edit(tab, "left.txt", "mine")
    (server.home / "left.txt").write_text("theirs")
    hub.warn()
    copied = toast(tab, "Your changes are in left-unsaved.txt.")
    open_copy = copied.get_by_role("button", name="Open the copy")
    expect(open_copy).to_be_visible()
    toast(tab, "Your server stops").get_by_title("Hide notification").click()
    hub.warn(0)
    expect(tab.countdown).to_have_text("Server is being stopped")

    server.stop()
    try:
        for place in (toast(tab, "Your server has stopped. Its GPU was idle"), tab.countdown, tab.panel):
            expect(place).to_contain_text("stopped")
            expect(place.get_by_role("button", name="Start it again")).to_be_visible()
        expect(open_copy).to_have_count(0)
        expect(copied).to_have_count(1)  # The one with the button fades away.
        expect(copied).to_be_visible()
    finally:
        hub.warn()
        server.start()
    expect(toast(tab, "Your server stops at")).to_be_visible()
    expect(toast(tab, "has stopped")).to_have_count(0)
    expect(open_copy).to_be_visible()
