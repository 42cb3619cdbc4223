"""One A100, as it was granted, in the light theme. Loading JupyterLab is slow, so the tests share a page."""

import json
import re

import nbformat
import psutil
import pytest
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect

from tests.panel.jupyter import Server, Tab, drawn, figure, grant
from tests.support.cluster import eventually
from tests.support.nvml import GIB, NOT_SUPPORTED, VERSION_MISMATCH, StandIn


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def gpu(nvml):
    return nvml.add()


@pytest.fixture(scope="module")
def server(tmp_path_factory, nvml, gpu):
    # A chart of one minute, so that its scale does not depend on how long the tests before have taken.
    folder, settings = tmp_path_factory.mktemp("server"), {"chartMinutes": 1}
    with Server(folder, nvml.environment | grant(1), settings=settings) as server:
        yield server


@pytest.fixture(scope="module")
def lab(browser, server):
    with Tab(browser, server, fake_clock=True) as tab:
        yield tab


@pytest.fixture
def tab(lab, nvml, gpu):
    nvml.heal()
    gpu.heal()
    gpu.utilization, gpu.memory_used, gpu.throttle = 40, 12 * GIB, 0
    lab.show()
    expect(figure(lab.panel, "utilization")).to_have_text("Utilization 40%")
    expect(lab.notices).to_be_empty()
    return lab


def collapse(tab):
    tab.run("application:toggle-right-area")
    expect(tab.panel).to_be_hidden()
    tab.until(lambda: not tab.open_streams())


def lines_of(element):
    """Its text, as the browser has wrapped it."""
    return element.evaluate(
        """element => {
            const [lines, range] = [new Map(), new Range()];
            for (const node of element.childNodes)
                for (let at = 0; at < node.length; at++) {
                    range.setStart(node, at);
                    range.setEnd(node, at + 1);
                    const {top} = range.getBoundingClientRect();
                    lines.set(top, (lines.get(top) ?? "") + range);
                }
            return [...lines.values()];
        }"""
    )


def test_the_grant_and_the_figures_follow_the_gpu(tab, gpu):
    expect(tab.panel.get_by_role("heading", level=2)).to_have_text("1 A100-SXM4-40GB")
    gpu.utilization, gpu.memory_used, gpu.throttle = 97, 20 * GIB, 0x4 | 0x20
    for text in (
        "Utilization 97%",
        "Memory 20.0 / 40.0 GiB",
        "Temperature 34 °C",
        "Power 62 / 400 W",
        "Clock 1095 / 1410 MHz",
        "Slowed by its power limit and high temperature.",
    ):
        expect(tab.panel).to_contain_text(text)
    expect(tab.status).to_have_text("GPU: 97% · 20.0 / 40.0 GiB")
    expect(tab.panel).not_to_contain_text(re.compile("simulated|shared", re.I))
    eventually(lambda: drawn(figure(tab.panel, "memory"))["heights"][-1:] == [pytest.approx(0.5, abs=0.06)])


def test_a_chart_gives_the_value_under_the_pointer(tab, gpu):
    chart = figure(tab.panel, "memory").get_by_role("img")
    chart.hover(position={"x": 3, "y": 10})
    expect(figure(tab.panel, "memory")).to_have_text(re.compile(r"At \d+:\d\d:\d\d.* / 40.0 GiB"))
    gpu.memory_used = 33 * GIB
    expect(tab.status).to_contain_text("33.0 / 40.0 GiB")
    expect(figure(tab.panel, "memory")).not_to_contain_text("33.0")
    tab.page.mouse.move(0, 0)
    expect(figure(tab.panel, "memory")).to_have_text("Memory 33.0 / 40.0 GiB")


def test_a_figure_that_is_not_reported_is_not_zero(tab, gpu):
    gpu.fail(NOT_SUPPORTED, "nvmlDeviceGetPowerUsage")
    expect(figure(tab.panel, "power")).to_have_text("Power not available")
    expect(figure(tab.panel, "utilization")).to_have_text("Utilization 40%")


def test_full_load_with_no_process_is_explained(tab, gpu):
    gpu.utilization, gpu.memory_used = 100, 0
    expect(tab.panel).to_contain_text("No process is using this GPU. Some cards go on reporting 100% after")
    gpu.memory_used = GIB
    expect(tab.panel).not_to_contain_text("No process is using")


def test_a_chart_has_what_happened_while_the_panel_was_closed(tab, gpu, server):
    def recorded():
        (series,) = server.api("gpu-spawner/api/history")["gpus"].values()
        return series["utilization_percent"]

    collapse(tab)
    gpu.utilization = 75
    eventually(lambda: recorded().count(75) >= 3)
    gpu.utilization = 40
    eventually(lambda: recorded()[-1] == 40)
    tab.show()
    chart = figure(tab.panel, "utilization")
    eventually(
        lambda: sum(height == pytest.approx(0.75, abs=0.04) for height in drawn(chart)["heights"]) >= 3
    )


def test_the_warning_of_full_memory_follows_its_setting(tab, gpu):
    gpu.memory_used = 37 * GIB
    expect(tab.notices).to_contain_text("Memory is nearly full on GPU 0.")
    expect(tab.status).to_have_attribute("title", re.compile("nearly full"))
    tab.run("settingeditor:open", query="GPU Panel")
    tab.page.locator(".jp-SettingsPanel").get_by_role("spinbutton").fill("95")
    expect(tab.notices).to_be_empty()
    tab.close_documents()


def test_the_time_span_is_saved(tab, server):
    tab.panel.get_by_label("Time span").select_option("5")
    expect(tab.panel.get_by_role("img", name="Memory over the last 5 minutes")).to_be_visible()
    eventually(lambda: server.api("lab/api/settings/gpu-spawner:plugin")["settings"].get("chartMinutes") == 5)


def test_an_error_is_explained_and_goes_away(tab, nvml):
    nvml.fail(VERSION_MISMATCH)
    expect(tab.notices).to_contain_text("driver and its library differ in version")
    expect(tab.status).to_contain_text("GPU: error")
    expect(tab.panel).not_to_contain_text("40%")
    nvml.heal()
    expect(tab.notices).to_be_empty()
    expect(tab.status).to_contain_text("GPU: 40%")


def test_the_notebook_that_holds_memory_can_be_shut_down(sole_opener, tab, nvml, gpu, server):
    name = "<img src=x onerror=alert(1)> %1.ipynb"
    pid = tab.start_kernel(name, f"device = open({str(nvml.device_file)!r})")
    gpu.run(pid, 11 * GIB)
    row = tab.panel.get_by_role("listitem").filter(has_text=name)
    expect(row).to_contain_text("11.0 GiB")

    row.get_by_role("button", name="Shut down").press("Enter")
    expect(tab.dialog).to_contain_text(f"{name} will stop running")
    tab.dialog.get_by_role("button", name="Cancel").click()
    expect(tab.dialog).to_have_count(0)
    assert [session["path"] for session in server.api("api/sessions")] == [name]

    row.get_by_role("button", name="Shut down").click()
    tab.dialog.get_by_role("button", name="Shut Down").click()
    eventually(lambda: not psutil.pid_exists(pid))
    gpu.end(pid)
    expect(row).to_have_count(0)


def test_notebooks_are_told_apart_by_folder_by_their_ends_and_after_renaming(
    sole_opener, tab, nvml, gpu, server
):
    paths = ["in/one/Untitled.ipynb", "in/two/Untitled.ipynb", f"{'a-long-name-' * 6}2.ipynb"]
    for folder in ("one", "two"):
        (server.home / "in" / folder).mkdir(parents=True)
    pids = [tab.start_kernel(path, f"device = open({str(nvml.device_file)!r})") for path in paths]
    for pid, size in zip(pids, (3, 2, 1), strict=True):
        gpu.run(pid, size * GIB)
    names = tab.panel.locator(".jp-Gpu-name")
    expect(names).to_have_text(paths)
    assert names.last.evaluate("name => name.scrollWidth <= name.clientWidth")
    assert {re.split("[/.]", line)[-1] for line in lines_of(names.first)} - {"", "Untitled"} == {"ipynb"}
    tab.panel.get_by_role("button", name=f"Shut down the kernel of {paths[1]}").click()
    expect(tab.dialog).to_contain_text(f"{paths[1]} will stop running")
    tab.dialog.get_by_role("button", name="Cancel").click()

    names.first.click()
    tab.page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session")
    renames = {paths[0]: "in/one/open.ipynb", paths[1]: "in/two/closed.ipynb", "in/two": "in/three"}
    for old, new in renames.items():
        tab.page.evaluate("paths => jupyterapp.serviceManager.contents.rename(...paths)", [old, new])
        expect(names.filter(has_text=new)).to_have_count(1)
    expect(names).to_have_text(["in/one/open.ipynb", "in/three/closed.ipynb", paths[2]])
    tab.close_documents()
    for pid in pids:
        gpu.end(pid)


def test_it_streams_for_a_panel_polls_for_the_status_bar_and_rests_otherwise(tab):
    tab.set_hidden(True)
    tab.until(lambda: not tab.open_streams())
    assert tab.requests_in(minutes=2) == []
    tab.set_hidden(False)
    tab.until(lambda: len(tab.open_streams()) == 1 and tab.requests[-1:] == ["history"])

    collapse(tab)
    tab.until(lambda: set(tab.requests_in(minutes=1)) == {"gpus?fresh=false"})

    tab.run("gpu-spawner:toggle-status")
    expect(tab.status).to_be_hidden()
    assert tab.requests_in(minutes=2) == []
    tab.run("gpu-spawner:toggle-status")
    tab.status.press("Enter")
    expect(tab.panel).to_be_focused()


def test_an_example_opens_as_a_copy_in_the_current_folder_and_replaces_nothing(tab, server):
    folder = server.home / "my work"
    folder.mkdir()
    (folder / "gpu-pytorch.ipynb").write_text("mine")
    tab.run("filebrowser:go-to-path", path="my work")
    listed = set()

    def list_the_folder(route):
        listed.update(each["name"] for each in server.api("api/contents/my work")["content"])
        route.fallback()

    tab.page.route("**/api/contents/**", list_the_folder)
    tab.panel.get_by_role("button", name="PyTorch notebook").click()
    expect(tab.page.locator(".jp-NotebookPanel")).to_contain_text("PyTorch")
    expect(tab.page.get_by_role("tab", name="gpu-pytorch-2.ipynb")).to_be_visible()
    tab.page.unroute_all(behavior="wait")

    # No file comes and goes in the list, which could make the file browser say "Directory not found".
    assert listed == {"gpu-pytorch.ipynb", "gpu-pytorch-2.ipynb"}
    assert {path.name for path in folder.iterdir() if path.is_file()} == listed
    assert (folder / "gpu-pytorch.ipynb").read_text() == "mine"
    copy = nbformat.read(folder / "gpu-pytorch-2.ipynb", 4)
    assert copy == nbformat.reads(json.dumps(server.api("gpu-spawner/api/notebooks/pytorch")), 4)
    with NotebookNotary(data_dir=server.environment["JUPYTER_DATA_DIR"]) as notary:
        assert notary.check_signature(copy)


def test_it_reconnects_to_a_server_that_was_away(tab, server, gpu):
    """The last on this page, because JupyterLab may put up a dialog of its own."""
    server.stop()
    try:
        expect(tab.notices).to_contain_text("these figures are old")
        expect(tab.status).to_contain_text("GPU: no connection")
        gpu.utilization = 55
    finally:
        server.start()
    tab.page.clock.fast_forward("00:30")  # the longest wait between tries
    expect(figure(tab.panel, "utilization")).to_have_text("Utilization 55%")
    expect(tab.notices).to_be_empty()
    # JupyterLab does not catch every request of its own that was under way. Ours would name the extension.
    tab.errors[:] = [each for each in tab.errors if "Failed to fetch" not in each or "gpu-spawner" in each]
