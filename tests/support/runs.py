"""`gpu-spawner run` as a process of its own, against a hub whose servers are real Jupyter Servers."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit
from uuid import uuid4

from gpu_spawner.sandbox.cluster import HUB_NAMESPACE
from gpu_spawner.sandbox.processes import LOOPBACK
from gpu_spawner.usage.queries import Store
from tests.support.cluster import eventually

# An image with no extension but Jupyter's terminals. Its homes count as a volume, and do outlast a pod.
JUPYTER = """
import json, sys
settings = pathlib.Path("jupyter").absolute()
settings.mkdir(exist_ok=True)
off = ["gpu_spawner.lab", "jupyter_lsp", "jupyterlab", "notebook", "notebook_shim"]
(settings / "jupyter_server_config.json").write_text(
    json.dumps({"ServerApp": {"jpserver_extensions": dict.fromkeys(off, False)}})
)
c.KubeSpawner.cmd = ["jupyterhub-singleuser", "--allow-root"]
c.KubeSpawner.environment = {"JUPYTER_CONFIG_PATH": str(settings)}
c.KubeSpawner.http_timeout = 120
def on_volume(path):
    return {
        "volumes": [{"name": "home", "nfs": {"server": "simulated", "path": "/"}}],
        "volume_mounts": [{"name": "home", "mountPath": str(path)}],
    }
HOMES = pathlib.Path("../homes").resolve()
"""


class Client:
    """One user's command line, in one working folder."""

    def __init__(self, hub, folder, user=None):
        self.hub, self.folder, self.user = hub, folder / "work", user or hub.user()
        self.folder.mkdir(exist_ok=True)
        self.environment = {"PATH": os.environ["PATH"], "JUPYTERHUB_API_TOKEN": self.user.token}
        self.address = ["--hub", hub.url]
        self.processes = []

    def begin(self, command, *arguments):
        out, err = (self.folder.parent / uuid4().hex for _ in range(2))
        line = [sys.executable, "-m", "gpu_spawner", command, *self.address, *arguments]
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                line, cwd=self.folder, env=self.environment, stdout=stdout, stderr=stderr
            )
        self.processes.append(process)
        return Invocation(process, out, err)

    def __call__(self, *arguments, status=0):
        return self.begin(*arguments).finish(status)

    def api(self, method, path="", **options):
        return self.hub.api(method, f"/gpu/runs{path}", self.environment["JUPYTERHUB_API_TOKEN"], **options)

    @property
    def runs(self):
        return self.api("GET").json()["runs"]

    @property
    def server_of_run(self):
        """As the query of a route."""
        [run] = self.runs
        return {"user": self.user.name, "server": run["server"]}

    @property
    def servers(self):
        answer = self.hub.api("GET", f"/users/{self.user.name}", params={"include_stopped_servers": 1})
        return answer.json()["servers"]

    @property
    def homes(self):
        homes = self.hub.cluster.sandbox.processes.folder / "homes"
        name = f"pod-{HUB_NAMESPACE}-jupyter-{self.user.name}"
        return [*homes.glob(name), *homes.glob(f"{name}--*")]

    @property
    def volumes(self):
        """Nothing in the sandbox lifts a claim's finalizer."""
        claims = self.hub.cluster.api.get(f"/api/v1/namespaces/{HUB_NAMESPACE}/persistentvolumeclaims")[
            "items"
        ]
        return [
            each["metadata"]["name"]
            for each in claims
            if each["metadata"].get("annotations", {}).get("hub.jupyter.org/username") == self.user.name
            and "deletionTimestamp" not in each["metadata"]
        ]

    def expect_nothing_left(self, records=1):
        """No run, named server, volume or pod, and only closed records in the ledger."""
        ledger = Store(str(self.hub.hub.folder / "gpu-spawner.sqlite"), is_owner=False)

        def check():
            assert (self.runs, self.servers.keys() - {""}, self.volumes) == ([], set(), [])
            assert not [
                name for name in self.hub.cluster.user_pods() if name.split("--")[0] == self.user.name
            ]
            assert len([each for each in ledger.read() if each.user == self.user.name]) == records
            assert not [each for each in ledger.read(only_open=True) if each.user == self.user.name]
            return True

        eventually(check)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


class Invocation:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    @property
    def out(self):
        return self._out.read_bytes()

    @property
    def err(self):
        return self._err.read_text()

    def hear(self, words):
        def check():
            has_ended = self.process.poll() is not None
            if not (is_said := words in self.err + self.out.decode()) and has_ended:
                raise RuntimeError(f"It ended without saying {words!r}:\n{self.err}")
            return is_said

        eventually(check, 180)
        return self

    def finish(self, status=0):
        assert self.process.wait(240) == status, self.err
        assert "Traceback (most recent call last):" not in self.err
        return self


@contextmanager
def breaking_relay(hub, after_sent, after_received):
    """Yields an address that leads to the hub, and its breaks so far: one after so many bytes each way."""
    left, breaks = {"sent": after_sent, "received": after_received}, []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((LOOPBACK, urlsplit(hub.url).port)) as far, suppress(OSError):
                ways = {self.request: ("sent", far), far: ("received", self.request)}
                while data := (source := select.select(list(ways), [], [])[0][0]).recv(2**16):
                    way, target = ways[source]
                    left[way] -= len(data)
                    if left[way] < 0 and way not in breaks:
                        breaks.append(way)
                        return
                    target.sendall(data)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_address[1]}", breaks
        finally:
            server.shutdown()
