"""Changing a GPU, under a scripted hub. tests/hub/test_lab_change.py has a real one."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.lab.hub import OWNER
from tests.panel.documents import edit, finish_saving, write_notebook
from tests.panel.jupyter import BASE_URL, Tab, button, toast

READY = re.compile(r"Your H100 is ready( · )?\d:\d\d left")


@pytest.fixture
def tab(lab, hub):
    yield lab
    hub.reset()
    lab.set_hidden(False)
    come_back(lab, lambda: lab.offers.all_inner_texts() == ["Change GPU\nGive back"])
    finish_saving(lab)
    lab.close_documents()


def come_back(tab, until):
    """As from another window. A page asks at most once a second."""
    tab.until(lambda: tab.page.evaluate("window.dispatchEvent(new Event('focus'))") and until())


def wait_in_line(tab, hub, place=2):
    hub.tell("waiting", place)
    come_back(tab, lambda: f"Number {place} in line" in tab.offers.inner_text())


def visit(tab, hub, place, name):
    """Clicks, and returns the query with which the hub's page was asked for."""
    button(place, name).click()
    return tab.until(lambda: hub.pages and hub.pages.pop())


def in_palette(tab):
    return tab.page.evaluate(
        """() => ["get", "change", "give-back", "take", "leave-line", "release", "call-off-release"]
            .filter(name => jupyterapp.commands.isVisible(`gpu-spawner:${name}`)).join(" ")"""
    )


def test_each_offer_saves_and_leads_to_the_hubs_page(tab, hub, server):
    (file := server.home / "notes.txt").touch()
    edit(tab, file.name, "mine")
    expect(tab.page).to_have_url(re.compile("notes.txt"))
    page = {"user": OWNER, "server": "a&b", "next": f"{BASE_URL}lab/tree/notes.txt"}
    assert visit(tab, hub, tab.panel, "Change GPU") == page
    assert file.read_text() == "mine"
    assert "editor:notes.txt" in server.api("lab/api/workspaces/default")["data"]
    assert visit(tab, hub, tab.offers, "Give back") == {**page, "gpu_count": "0"}
    assert in_palette(tab) == "change give-back release"

    hub.has_gpu = False
    come_back(tab, lambda: in_palette(tab) == "get")
    for place in (tab.panel, tab.offers):
        assert visit(tab, hub, place, "Get a GPU") == page
    hub.has_routes = False
    come_back(tab, lambda: in_palette(tab) == "")
    expect(tab.page.get_by_role("button", name="Get a GPU")).to_have_count(0)
    hub.reset()
    server.api("gpu-spawner/api/change")


def test_it_does_not_go_on_while_a_document_cannot_be_saved(tab, hub, server):
    (file := server.home / "both.txt").write_text("old")
    edit(tab, file.name, "mine")
    file.write_text("theirs")
    button(tab.offers, "Give back").click()
    told = toast(tab, "Your GPU was not changed, because both.txt is not saved.")
    told.get_by_title("Hide notification").click()
    assert (hub.pages, file.read_text()) == ([], "theirs")
    tab.close_documents()
    assert visit(tab, hub, tab.offers, "Give back")["gpu_count"] == "0"


def test_the_place_in_line_shows_and_can_be_given_up(tab, hub):
    for place in (tab.panel, tab.offers):
        wait_in_line(tab, hub)
        hub.tell("waiting", 1, message="No <b>node</b> has one.")
        expect(place).to_contain_text("Number 1 in line")
        expect(tab.panel).to_contain_text("No <b>node</b> has one.")
        button(place, "Leave the line").click()
        expect(place).not_to_contain_text("in line")
        assert hub.change["state"] == "none"


def test_a_hidden_tab_tells_of_the_turn_and_then_once_of_its_lapse(tab, hub):
    tab.page.evaluate(
        """() => {
            window.desktop = [];
            window.Notification = class {
                static permission = "default";
                static requestPermission = async () => (this.permission = "granted");
                constructor(title) { desktop.push(title); }
                close() { desktop.push("closed"); }
            };
        }"""
    )
    wait_in_line(tab, hub)
    (box := tab.panel.get_by_label("Notify me on the desktop")).click()
    expect(box).to_be_checked()
    tab.set_hidden(True)
    hub.tell("held")
    expect(tab.page).to_have_title(re.compile(r"^\d:\d\d Your H100 is ready · "))
    for place in (tab.panel, tab.offers):
        expect(place).to_contain_text(READY)
    expect(tab.page).not_to_have_title(tab.page.title())
    assert hub.pages == []
    assert "gpu_count" not in visit(tab, hub, toast(tab, "Your H100 is ready. It is held until"), "Take it")

    hub.tell("none", message="Your hold has lapsed.")
    expect(told := toast(tab, "Your hold has lapsed.")).to_be_visible()
    expect(tab.page).not_to_have_title(re.compile("ready"))
    assert tab.page.evaluate("desktop") == ["Your H100 is ready", "closed"]
    assert hub.change["message"]  # for as long as nobody can have seen it
    tab.set_hidden(False)
    come_back(tab, lambda: hub.change["message"] is None)
    assert visit(tab, hub, told, "Ask again")["user"] == OWNER
    button(tab.panel, "Dismiss").click()
    expect(told).to_have_count(0)


def test_notebook_offers_it_too_and_the_other_tabs_save(browser, tab, hub, server):
    (file := server.home / "plain.txt").touch()
    with Tab(browser, server, "edit/plain.txt", beside=tab) as notebook:
        notebook.show()
        edit(notebook, file.name, "mine")
        (other := server.home / "other.txt").touch()
        edit(tab, other.name, "from another tab")
        assert visit(notebook, hub, notebook.panel, "Change GPU")["next"] == f"{BASE_URL}edit/plain.txt"
        assert file.read_text() == "mine"
        tab.until(lambda: other.read_text() == "from another tab")


# It comes last, because the server then takes itself for stopped.
def test_giving_back_later_warns_first_can_be_called_off_and_keeps_what_no_tab_saw(lab, hub, server):
    tab = lab

    def ask():
        button(tab.panel, "Give the GPU back when this finishes").click()
        expect(tab.dialog).to_contain_text("Your notebooks lose their variables")
        button(tab.dialog, "Give it back then").click()
        expect(tab.offers).to_contain_text("GPU goes back when this finishes")

    code = "import os, time\nprint('began')\nwhile not os.path.exists('go'): time.sleep(0.05)\nprint('ended')"
    write_notebook(server.home / "train.ipynb", code)
    tab.run("docmanager:open", path="train.ipynb", kernel={"name": "python3"})
    tab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext?.session?.kernel?.status == 'idle'"
    )
    tab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells').catch(() => null)")
    expect(tab.page.locator(".jp-OutputArea-output")).to_have_text("began")
    ask()
    button(tab.offers, "Keep my GPU").click()
    ask()
    tab.run("docmanager:save")
    tab.close_documents()
    (notes := server.home / "last.txt").touch()
    edit(tab, notes.name, "mine")

    (server.home / "go").touch()
    expect(tab.countdown).to_have_text("Server is being stopped")
    assert hub.calls.count("POST release") == 1
    tab.until(lambda: notes.read_text() == "mine")
    assert nbformat.read(server.home / "train-output.ipynb", 4).cells[0].outputs[0].text == "began\nended\n"
