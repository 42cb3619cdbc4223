"""The package as users install it, away from the checkout, through to the demo in a browser."""

import gzip
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.browser import chromium, log_in, pick
from tests.support.cluster import eventually
from tests.support.nodes import GPU, t4
from tests.support.pods import assert_no_gpu, limits

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **options):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Has `venv`, and `source`: a git repository of the working tree."""
    home = tmp_path_factory.mktemp("install")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (home / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / "source" / name)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=home / "source")
    run(ROOT / "scripts/uv", "venv", "--seed", "--python", sys.executable, "venv", cwd=home)
    return home


def install(home, requirement):
    run(ROOT / "scripts/uv", "pip", "install", "--python", home / "venv", requirement, cwd=home)


def without_node(home):
    """An environment whose Node is too old to be of use, and fails at whatever it is asked to run."""
    (home / "old").mkdir(exist_ok=True)
    for name in ("node", "npm"):
        (home / "old" / name).write_text('#!/bin/sh\n[ "$1" = --version ] && echo v12.22.9\n')
        (home / "old" / name).chmod(0o755)
    return {**os.environ, "PATH": f"{home / 'old'}{os.pathsep}{os.environ['PATH']}"}


@contextmanager
def demo(home, end_with):
    """Yields its address and process. Afterwards, nothing of it may be left."""
    scratch = home / f"scratch-{end_with}"
    scratch.mkdir()
    command = [home / "venv/bin/gpu-spawner", "demo"]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            yield url, next(scratch.glob("*/admin.kubeconfig"))
            children = psutil.Process(process.pid).children(recursive=True)
            listening = {c.laddr.ip for p in children for c in p.net_connections() if c.status == "LISTEN"}
            assert {address.split(".")[0] for address in listening} == {"127"}
        finally:
            process.send_signal(end_with)
    assert process.returncode == (-end_with if end_with == signal.SIGKILL else 0)
    eventually(lambda: not [child for child in children if is_alive(child)])
    eventually(lambda: not list(scratch.glob("gpu-spawner-*")))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_panel(page):
    page.locator(".jp-SideBar [data-id=gpu-spawner-sidebar]").click()
    return page.locator("#gpu-spawner-sidebar")


def test_the_wheel(home, sandbox):
    run(ROOT / "scripts/uv", "build", "--python", sys.executable, "-o", home / "dist", cwd=home / "source")
    (wheel,) = (home / "dist").glob("*.whl")
    (sdist,) = (home / "dist").glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(
            "/labextension/build/gpu-spawner/static/remoteEntry" in name for name in archive.getnames()
        )
    with zipfile.ZipFile(wheel) as archive:
        scripts = [name for name in archive.namelist() if "/labextensions/" in name and name.endswith(".js")]
        assert 0 < sum(len(gzip.compress(archive.read(name))) for name in scripts) <= 59_000

    install(home, wheel)
    program = home / "venv/bin/gpu-spawner"
    assert "T4" in run(program, "inventory", "--from", "-", cwd=home, input=yaml.safe_dump(t4()))
    without_extra = subprocess.run([program, "demo"], capture_output=True, text=True)
    assert (without_extra.returncode, "`demo` extra" in without_extra.stderr) == (1, True)

    install(home, f"{wheel}[demo]")
    with demo(home, signal.SIGINT) as (url, kubeconfig), chromium() as browser:

        def open_lab(page, name):
            page.get_by_role("button", name="Start").click()
            expect(page.locator(".jp-Launcher")).to_be_visible(timeout=180_000)
            get = ["get", "pod", f"jupyter-{name}", "-n", "jupyterhub", "-o", "yaml"]
            return yaml.safe_load(
                run(sandbox.programs / "kubectl", "--kubeconfig", kubeconfig, *get, cwd=home)
            )

        first = log_in(browser, f"{url}/hub", "first", viewport={"width": 1366, "height": 768})
        expect(first.locator("#gpu-selector")).to_contain_text("simulated")
        expect(first.locator("#gpu-models")).to_contain_text("5 of 8 free")
        pick(first, "A100", "MIG slice 3g.20gb", wait="background")  # with the question of how to wait
        button = first.get_by_role("button", name="Start")
        assert button.evaluate("(button) => button.getBoundingClientRect().bottom + scrollY") <= 768
        pick(first, "A100", "Exclusive", count=2)
        pod = open_lab(first, "first")
        assert (pod["spec"]["nodeName"], limits(pod)) == ("a100-1", {GPU: "2"})
        expect(first.locator(".jp-Gpu-status")).to_contain_text("2 simulated GPUs")
        panel = open_panel(first)
        expect(panel.locator(".jp-Gpu-header")).to_have_text("2 A100-SXM4-40GBSimulated")
        expect(panel.get_by_role("group")).to_have_count(2)
        expect(panel.locator("canvas")).to_have_count(4)
        expect(panel.get_by_role("status")).to_be_empty()

        second = log_in(browser, f"{url}/hub", "second")
        expect(second.locator("#gpu-models")).to_contain_text("3 of 8 free")
        pod = open_lab(second, "second")
        assert_no_gpu(pod, tolerates=["hub.jupyter.org/dedicated", "hub.jupyter.org_dedicated"])
        assert pod["spec"]["nodeName"].startswith("cpu-")
        panel = open_panel(second)
        expect(panel).to_contain_text("This server has no GPU.")
        panel.get_by_role("button", name="Get a GPU").click()
        second.wait_for_url("**/hub/gpu/change?*")


def test_a_git_url_on_a_machine_without_node(home):
    pip, url = home / "venv/bin/pip", f"git+file://localhost{home}/source"
    run(pip, "uninstall", "--yes", "gpu-spawner", cwd=home)
    run(pip, "install", "--no-compile", f"gpu-spawner[demo] @ {url}", cwd=home, env=without_node(home))
    assert list(home.glob("venv/share/jupyter/labextensions/gpu-spawner/static/remoteEntry.*.js"))
    with demo(home, signal.SIGKILL) as (url, _), chromium() as browser:
        page = log_in(browser, f"{url}/hub", "someone")
        pick(page, "RTX 3070", "Shared")
        expect(page.locator("#gpu-about-time-slicing")).to_be_visible()
        expect(page.locator("#gpu-about-exclusive")).to_be_hidden()
