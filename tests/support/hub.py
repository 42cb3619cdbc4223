"""A real hub on the sandbox, as its users and its admin see it."""

import html
import itertools
import json
import os
import re
import secrets
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from uuid import uuid4

import requests

from gpu_spawner.sandbox.api import ApiError, path_of
from gpu_spawner.sandbox.cluster import GPU_RULES
from gpu_spawner.sandbox.hub import Hub
from gpu_spawner.sandbox.objects import nvidia_node
from tests.support.cluster import Cluster, eventually
from tests.support.forks import ForkedHub
from tests.support.pods import env

_numbers = itertools.count()
IS_TEST = "PYTEST_VERSION" in os.environ
"""Benchmarks use this module too."""
ADMIN_TOKEN = secrets.token_hex()

# Zero to JupyterHub's settings, and a server that starts much faster than JupyterLab.
BASE = f"""
import gpu_spawner
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 0}}
c.Spawner.consecutive_failure_limit = 5
c.JupyterHub.allow_named_servers = True
c.JupyterHub.services = [{{"name": "tests", "api_token": {ADMIN_TOKEN!r}}}]
c.JupyterHub.load_roles = [{{
    "name": "tests", "services": ["tests"],
    "scopes": ["admin:users", "admin:groups", "admin:servers", "tokens"],
}}]
c.Authenticator.admin_users = {{"admin"}}
c.KubeSpawner.start_timeout = 60
c.KubeSpawner.cmd = ["sh", "-c", 'exec {sys.executable} -S -m http.server --bind "$POD_IP" 8888']
"""
# The hub hashes a token 16,384 times for each request, and waits for the disk at each commit. A killed hub
# loses nothing without that wait. Benchmarks leave both as they are.
SHORTCUTS = """
import jupyterhub.orm, jupyterhub.utils, sqlalchemy, sqlite3
@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def skip_fsync(connection, _, sqlite=sqlite3.Connection):
    if isinstance(connection, sqlite) and "jupyterhub." in str(*connection.execute("PRAGMA database_list")):
        connection.execute("PRAGMA synchronous=OFF")
jupyterhub.orm.Hashed.rounds = 1
jupyterhub.utils.hash_token.__defaults__ = (8, 1, "sha512")
"""


class TidyHub(Hub):
    """Removes its servers' pods when it stops. Those of a failed test would hold GPUs in later tests."""

    def __init__(self, sandbox, *arguments):
        super().__init__(sandbox, *arguments)
        self._api = sandbox.api
        self._earlier_pods = self._server_pods().keys()

    def stop(self):
        super().stop()
        for uid, path in self._server_pods().items():
            if uid not in self._earlier_pods:
                with suppress(ApiError):  # it may have been on its way out
                    self._api.patch(path, {"metadata": {"finalizers": None}})
                    self._api.delete(path)

    def _start_process(self):
        if not IS_TEST:
            return super()._start_process()
        processes = self._sandbox.processes
        return processes.adopt(
            self._name, ForkedHub(self._environment, self.folder, processes.log_of(self._name))
        )

    def _server_pods(self):
        pods = self._api.get("/api/v1/pods", labelSelector="component=singleuser-server")["items"]
        return {pod["metadata"]["uid"]: path_of({**pod, "apiVersion": "v1", "kind": "Pod"}) for pod in pods}


def new_hub(sandbox, config, rules=GPU_RULES, kubeconfig=None):
    name = f"hub-{next(_numbers)}"
    config = BASE + SHORTCUTS * IS_TEST + config
    return TidyHub(sandbox, name, kubeconfig or sandbox.hub_account(name, rules), config)


@contextmanager
def running_hub(sandbox, config, rules=GPU_RULES, base_url="/", kubeconfig=None):
    hub = new_hub(sandbox, f"c.JupyterHub.bind_url += {base_url!r}\n{config}", rules, kubeconfig)
    try:
        hub.start(base_url)
        yield HubClient(hub, Cluster(sandbox), base_url)
    finally:
        hub.stop()


def new_session():
    session = requests.Session()
    session.trust_env = False
    return session


def at_once(function, *arguments):
    with ThreadPoolExecutor(max(1, len(arguments[0]))) as pool:
        return list(pool.map(function, *arguments))


def race(users, options):
    """All ask at the same time. For each: None if the server started, or why not."""
    return at_once(lambda user: user.ask(options) or user.outcome(), users)


class HubClient:
    def __init__(self, hub, cluster, base_url):
        self.hub, self.cluster, self.url = hub, cluster, f"{hub.url}{base_url}hub"
        self._base_url = base_url

    @property
    def log(self):
        return self.hub.process.log.read_text()

    def api(self, method, path, token=ADMIN_TOKEN, **options):
        with new_session() as session:
            headers = {"Authorization": f"token {token}"} if token else {}
            return session.request(method, f"{self.url}/api{path}", headers=headers, timeout=90, **options)

    def user(self, name=None, groups=()):
        name = name or f"user{next(_numbers)}"
        self.api("POST", f"/users/{name}")
        for group in groups:
            self.api("POST", f"/groups/{group}")
            self.api("POST", f"/groups/{group}/users", json={"users": [name]}).raise_for_status()
        return User(self, name)

    def offers(self, token=ADMIN_TOKEN):
        response = self.api("GET", "/gpu/offers", token)
        assert response.status_code == 200, response.text
        return response.json()["offers"]

    def metrics(self):
        """Ours, without their prefix. It needs `authenticate_prometheus = False`."""
        response = self.api("GET", "/metrics", token=None)
        assert "jupyterhub_" in response.text
        samples = re.findall(r"^gpu_spawner_(.+) (\S+)$", response.text, re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def sql(self, statement, file="jupyterhub.sqlite"):
        with closing(sqlite3.connect(self.hub.folder / file)) as database, database:
            return database.execute(statement).fetchall()

    def stored_line(self):
        rows = self.sql("SELECT user_name FROM gpu_spawner_claims ORDER BY joined_at", "gpu-spawner.sqlite")
        return [name for (name,) in rows]

    def finish_stops(self):
        """Waits until the hub has no pod left that it means to delete."""
        eventually(lambda: not self.sql("SELECT * FROM gpu_spawner_stops"))

    def expect_free(self, expected, token=ADMIN_TOKEN):
        """Waits until the free counts, by model and then by MIG profile or mode, are just these."""

        def check():
            found = {}
            for offer in self.offers(token):
                key = " ".join((offer["model"], offer["mig_profile"] or offer["mode"]))
                found[key.removesuffix(" exclusive")] = offer["free"]
            assert found == expected
            return True

        eventually(check)

    def catch_up(self):
        """Waits until the hub has seen every change so far: watches deliver changes in order."""
        marker = Cluster(self.cluster.sandbox)
        # A new name each time, because the hub may not yet have seen the last marker's pod go.
        name = f"marker-{uuid4().hex[:8]}"
        marker.add(nvidia_node(name, "Marker", 1024, labels={"pool": "users"}))
        marker.hold(name, {"nvidia.com/gpu": 1}, name=name, priorityClassName="system-node-critical")
        eventually(lambda: [o["free"] for o in self.offers() if o["model"] == "Marker"] == [0])
        marker.empty()
        eventually(lambda: all(o["model"] != "Marker" for o in self.offers()))

    def restart(self):
        """Kills the hub, and starts it again with the same database."""
        self.hub.process.signal(signal.SIGKILL)
        self.hub.process.popen.wait()
        self.hub.start(self._base_url)

    def stop_all(self):
        if self.hub.process.popen.poll() is not None:  # a test killed it, and failed before the restart
            self.hub.start(self._base_url)

        def stopped():
            active = self.api("GET", "/users?state=active").json()
            paths = [f"/users/{user['name']}/servers/{name}" for user in active for name in user["servers"]]
            at_once(lambda path: self.api("DELETE", path), paths)
            return not active

        eventually(stopped)


class User:
    def __init__(self, hub, name, server=""):
        self.hub, self.name, self.server = hub, name, server
        self._path = f"/users/{name}/servers/{server}" if server else f"/users/{name}/server"

    def named(self, server):
        return User(self.hub, self.name, server)

    @property
    def token(self):
        return self.hub.api("POST", f"/users/{self.name}/tokens").json()["token"]

    @property
    def pod(self):
        return self.hub.cluster.user_pods().get(f"{self.name}--{self.server}" if self.server else self.name)

    @property
    def saved_options(self):
        return self.hub.api("GET", f"/users/{self.name}").json()["servers"][""]["user_options"]

    def ask(self, options=None):
        """By REST. Returns the refusal, if it came with the answer."""
        response = self.hub.api("POST", self._path, json=options)
        assert response.status_code in (201, 202, 400, 409), response.text
        return None if response.ok else response.json()["message"]

    def outcome(self, times_out=False):
        """None once the server is ready, or why it did not start."""

        def read():
            progress = self.hub.api("GET", f"{self._path}/progress")
            # While the hub removes the pod of a server that timed out, it answers that nothing is starting.
            assert progress.ok, progress.text
            return progress.text.splitlines()

        lines = eventually(read) if times_out else read()
        last = json.loads([line for line in lines if line.startswith("data:")][-1].removeprefix("data:"))
        return None if last.get("ready") else last["message"].removeprefix("Spawn failed: ")

    def hear(self, words):
        """Waits for the progress event that has these words, and returns it."""
        heard = []
        with self.hub.api("GET", f"{self._path}/progress", stream=True) as progress:
            for line in progress.iter_lines(chunk_size=1):
                if line.startswith(b"data:"):
                    heard.append(event := json.loads(line.removeprefix(b"data:")))
                    if words in event["message"]:
                        return event
        raise AssertionError(f"{words!r} is not in {heard}")

    def wait(self, place, **options):
        assert self.ask({**options, "gpu_wait": True}) is None
        return self.hear(f"number {place} in line")

    def start(self, options=None):
        refusal = self.ask(options) or self.outcome()
        assert refusal is None, refusal
        return self.pod

    def refusal(self, options=None):
        message = self.ask(options) or self.outcome()
        assert message
        assert self.pod is None
        return message

    def report(self, **fields):
        """As the server's extension would."""
        return self.hub.api("POST", "/gpu/activity", env(self.pod)["JUPYTERHUB_API_TOKEN"], json=fields)

    @property
    def whose(self):
        return {"user": self.name, "server": self.server}

    def change(self, body=None, method="POST", token=ADMIN_TOKEN):
        return self.hub.api(method, "/gpu/change", token, params=self.whose, json=body)

    def expect_change(self, state):
        """Waits until the server's change of GPU is in this state, and returns the hub's answer."""
        return eventually(lambda: (it := self.change(method="GET").json())["state"] == state and it)

    def switch(self, body):
        """Returns the new pod."""
        assert (answer := self.change(body)).status_code == 202, answer.text
        assert self.expect_change("none")["message"] is None
        assert self.pod, self.hub.log[-6000:]
        return self.pod

    def stop(self):
        self.hub.api("DELETE", self._path).raise_for_status()
        eventually(lambda: self.server not in self.hub.api("GET", f"/users/{self.name}").json()["servers"])

    def log_in(self):
        """A browser without JavaScript."""
        self.session = new_session()
        self.session.get(f"{self.hub.url}/login")
        fields = {"username": self.name, "password": "any", "_xsrf": self.session.cookies["_xsrf"]}
        assert self.session.post(f"{self.hub.url}/login", fields, allow_redirects=False).status_code == 302
        return self

    def form(self):
        page = self.session.get(f"{self.hub.url}/spawn")
        assert page.status_code == 200
        return page.text

    def submit(self, fields):
        """Returns the refusal, if there is one."""
        action = html.unescape(re.search(r'id="spawn_form"\s+action="([^"]+)"', self.form())[1])
        return self._result(self.session.post(self.hub.hub.url + action, fields, allow_redirects=False))

    def follow_link(self, query):
        return self._result(self.session.get(f"{self.hub.url}/spawn?{query}", allow_redirects=False))

    def _result(self, response):
        if response.status_code == 302:
            return self.outcome()
        return html.unescape(re.search(r"spawn-error-msg[^>]*>Error: (.*?)</p>", response.text, re.DOTALL)[1])
