"""A real Jupyter server with the installed panel, and a page of it.

A test must not rename or delete anything in the folder that the file browser shows. If the server is listing
that folder just then, it answers 404, and JupyterLab covers the page with the dialog "Directory not found".
"""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from playwright.sync_api import expect

from tests.support.browser import new_context
from tests.support.cluster import eventually

TOKEN = "panel-tests"
# Not "/", so that a route which ignores the base URL fails here as it would under a hub.
BASE_URL = "/user/someone/"


def grant(count, **more):
    values = {"count": count, "model": "A100-SXM4-40GB", "resource": "nvidia.com/gpu", **more}
    return {f"GPU_SPAWNER_{key.upper()}": str(value) for key, value in values.items()}


def figure(parent, name):
    return parent.locator(f"[data-figure={name}]")


def button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def toast(tab, text):
    return tab.page.locator(".Toastify__toast").filter(has_text=text)


def drawn(chart):
    """A chart's line: its colour, and its height from 0 to 1 in each column of pixels that it crosses."""
    return chart.locator("canvas").evaluate(
        """canvas => {
            const {width, height} = canvas;
            const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
            const line = {color: null, heights: []};
            let strongest = 0;
            for (let x = 0; x < width; x++)
                for (let y = 0; y < height; y++) {
                    const [r, g, b, alpha] = data.slice(4 * (y * width + x), 4 * (y * width + x + 1));
                    if (alpha < 128) continue;
                    if (alpha > strongest) [strongest, line.color] = [alpha, [r, g, b]];
                    line.heights.push(1 - y / height);
                    break;
                }
            return line;
        }"""
    )


class Server:
    """Serves JupyterLab at `lab`, and Notebook at `tree` and `notebooks/...`."""

    def __init__(
        self, folder, environment, extension=True, theme="JupyterLab Light", settings=None, hub=None
    ):
        self.home, self._folder, self._port = folder / "home", folder, 0
        self.home.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GPU_SPAWNER_", "JUPYTER"))}
        self.environment = {
            **inherited,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "IPYTHONDIR": str(folder / "ipython"),
            **{f"JUPYTER_{kind}_DIR": str(folder / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")},
            "JUPYTER_PREFER_ENV_PATH": "0",
            **environment,
        }
        config = {
            "ServerApp": {
                "ip": "127.0.0.1",
                "allow_root": True,
                "base_url": BASE_URL,
                "root_dir": str(self.home),
                "jpserver_extensions": {"gpu_spawner.lab": extension, "jupyter_lsp": False},
                "tornado_settings": {"page_config_data": {"buildCheck": False}},
            },
            "IdentityProvider": {"token": TOKEN},
            "LabApp": {"expose_app_in_browser": True, "extension_manager": "readonly"},
            "JupyterNotebookApp": {"expose_app_in_browser": True},
            "GPUMonitor": {"interval": 0.2, "idle_interval": 0.5, "timeout": 60},
        }
        if hub:  # what jupyterhub-singleuser would set
            self.environment |= {**hub.environment, "PYTHONPATH": str(Path(__file__).parents[2])}
            config["ServerApp"]["identity_provider_class"] = "tests.lab.identity.Visitors"
            config["ServerApp"]["tornado_settings"]["page_config_data"] |= {
                "hubHost": hub.url,
                "hubPrefix": "/hub/",
            }
            config["GPUMonitor"] |= {"line_interval": 0.1, "release_after": 2}
        self._write("jupyter_server_config.json", config)
        for plugin, values in {
            "@jupyterlab/apputils-extension/themes": {"theme": theme},
            "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
            # On a slow machine, it would save a test's document or ask "File Changed" in mid-test.
            "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
            "gpu-spawner/plugin": settings or {},
        }.items():
            self._write(f"lab/user-settings/{plugin}.jupyterlab-settings", values)

    def _write(self, name, content):
        path = self._folder / "config" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))

    def start(self):
        """On the same port as before, if there was a before."""
        command = [sys.executable, "-m", "jupyter_server", f"--port={self._port}", "--port-retries=0"]
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        info = self._folder / f"runtime/jpserver-{self._process.pid}.json"
        # The file is there before all of it is written.
        eventually(lambda: self._process.poll() is not None or (info.exists() and "}" in info.read_text()))
        assert self._process.poll() is None, (self._folder / "server.log").read_text()
        self._port = json.loads(info.read_text())["port"]
        self.url = f"http://127.0.0.1:{self._port}{BASE_URL}"
        eventually(self._listens)  # which it does only after it has written that file

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def stop(self):
        """By force, because Jupyter Server can wait for ever on a thread that was serving a file."""
        server = psutil.Process(self._process.pid)
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def api(self, route, method="GET", **body):
        headers = {"Authorization": f"token {TOKEN}"}
        response = requests.request(method, self.url + route, headers=headers, json=body or None, timeout=60)
        response.raise_for_status()
        return response.json() if response.content else None


class Tab:
    """A page, with what it asked of our routes and what went wrong in its scripts."""

    def __init__(self, browser, server, path="lab", fake_clock=False, beside=None, **options):
        self._is_first = beside is None
        options = {"viewport": {"width": 1280, "height": 900}, **options}
        context = beside.page.context if beside else new_context(browser, **options)
        self.page = page = context.new_page()
        self.errors, self.requests, self.streams = [], [], []
        page.on("pageerror", self._note_error)
        page.on("request", lambda request: self._note_request(request.url))
        page.on("websocket", lambda socket: "/api/stream" in socket.url and self.streams.append(socket))
        if fake_clock:
            page.clock.install()
        page.goto(f"{server.url}{path}?token={TOKEN}")
        page.wait_for_function("window.jupyterapp?.restored.then(() => true)", timeout=120_000)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        self._is_lab = path == "lab"
        if self._is_lab:
            # An empty JupyterLab opens one in its own time, and takes the focus from wherever it is.
            expect(page.locator(".jp-MainAreaWidget:focus-within .jp-Launcher")).to_be_visible()
        self.panel = page.locator("#gpu-spawner-sidebar")
        self.notices = self.panel.get_by_role("status")
        self.status = page.locator(".jp-Gpu-status")
        self.dialog = page.locator(".jp-Dialog")
        self.offers = page.locator(".jp-Gpu-offersStatus")
        self.time_left = page.locator(".jp-Gpu-timeStatus")
        self.countdown = page.locator(".jp-Gpu-countdownStatus")

    def _note_error(self, error):
        # Notebook 7.7 throws this on each of its pages, with or without the panel.
        if not ("reading 'schema'" in error.message and "notebook_core" in error.stack):
            self.errors.append(error.stack)

    def _note_request(self, url):
        # JupyterLab ends each address with the time, against caches.
        if found := re.search(r"/gpu-spawner/api/(.*?)([?&]\d+)?$", url):
            self.requests.append(found[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.page.context if self._is_first else self.page).close()
        assert not self.errors, self.errors

    def run(self, command, **arguments):
        script = "([command, args]) => jupyterapp.commands.execute(command, args).then(() => null)"
        self.page.evaluate(script, [command, arguments])

    def close_documents(self):
        """Discards all in the main area but the launcher.

        It takes one at a time, because a toolbar throws if it is shown and disposed of in the same moment.
        """
        close_one = """() => {
            const widgets = [...jupyterapp.shell.widgets("main")];
            const widget = widgets.find(each => !each.content?.hasClass("jp-Launcher"));
            widget?.dispose();
            return widget !== undefined;
        }"""
        while self.page.evaluate(close_one):
            pass

    def show(self):
        self.run("gpu-spawner:show")
        expect(self.panel).to_be_visible()
        if self._is_lab:  # the focus comes a moment later, and would take a test's keys
            expect(self.panel).to_be_focused()

    def start_kernel(self, path, code="pass"):
        """Starts a notebook's kernel, runs `code` in it, and returns its process id."""
        return self.page.evaluate(
            """async ([path, code]) => {
                const {contents, sessions} = jupyterapp.serviceManager;
                const content = {cells: [], metadata: {}, nbformat: 4, nbformat_minor: 5};
                await contents.save(path, {type: "notebook", format: "json", content});
                const name = path.split("/").pop();
                const options = {path, name, type: "notebook", kernel: {name: "python3"}};
                const {kernel} = await sessions.startNew(options);
                const user_expressions = {pid: "__import__('os').getpid()"};
                const reply = await kernel.requestExecute({code, user_expressions}).done;
                return Number(reply.content.user_expressions.pid.data["text/plain"]);
            }""",
            [path, code],
        )

    def until(self, condition):
        """Like `eventually`, but the page's events arrive meanwhile."""
        return eventually(lambda: self.page.wait_for_timeout(10) or condition())

    def open_streams(self):
        return [stream for stream in self.streams if not stream.is_closed()]

    def requests_in(self, minutes):
        """What it asks of our routes while this much time passes on its fake clock."""
        self._catch_up()
        before = len(self.requests)
        for _ in range(minutes):
            self.page.clock.fast_forward("01:00")
            self._catch_up()
        return self.requests[before:]

    def _catch_up(self):
        """Requests are reported in order, so all that came before are known once this one is."""
        with self.page.expect_request("**/api/status"):
            self.page.evaluate("fetch(jupyterapp.serviceManager.serverSettings.baseUrl + 'api/status')")

    def set_hidden(self, hidden):
        """A headless page is never hidden, so this tells its scripts what a browser would."""
        self.page.evaluate(
            """hidden => {
                const state = {hidden, visibilityState: hidden ? "hidden" : "visible"};
                for (const [key, value] of Object.entries(state))
                    Object.defineProperty(document, key, {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )
