"""A real JupyterHub and its proxy, on loopback, starting servers in the sandbox."""

import json
import os
import secrets
import socket
import sys
from pathlib import Path

import requests

from gpu_spawner.sandbox.cluster import HUB_NAMESPACE, Sandbox
from gpu_spawner.sandbox.processes import LOOPBACK, Process, free_port

_PREAMBLE = """\
import json, pathlib
c = get_config()
for section, values in json.loads(pathlib.Path(__file__).with_name("sandbox.json").read_text()).items():
    c[section].update(values)
"""


class Hub:
    def __init__(
        self, sandbox: Sandbox, name: str, kubeconfig: Path, config: str, port: int | None = None
    ) -> None:
        """`config` is the text of a `jupyterhub_config.py`.

        The sandbox's own settings are applied before it.
        """
        self._sandbox, self._name = sandbox, name
        self._port, self._proxy_port = port or free_port(), free_port()
        self.url = f"http://{LOOPBACK}:{self._port}"
        self.folder = sandbox.processes.folder / name
        self.folder.mkdir()
        self._environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("KUBERNETES_")},
            "PATH": f"{sandbox.programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "KUBECONFIG": str(kubeconfig),
            "CONFIGPROXY_AUTH_TOKEN": secrets.token_hex(),
        }
        settings = {
            "JupyterHub": {
                "bind_url": self.url,
                "hub_bind_url": f"http://{LOOPBACK}:{free_port()}",
                "authenticator_class": "dummy",
                "cleanup_servers": False,
            },
            "ConfigurableHTTPProxy": {
                "should_start": False,
                "api_url": f"http://{LOOPBACK}:{self._proxy_port}",
            },
            "Authenticator": {"allow_all": True},
            "KubeSpawner": {"namespace": HUB_NAMESPACE, "cmd": ["jupyterhub-singleuser", "--allow-root"]},
        }
        (self.folder / "sandbox.json").write_text(json.dumps(settings))
        (self.folder / "jupyterhub_config.py").write_text(_PREAMBLE + config)
        self._proxy: Process | None = None
        self._process: Process | None = None

    @property
    def process(self) -> Process:
        assert self._process, "the hub has not been started"
        return self._process

    def start(self, base_url: str = "/") -> None:
        """Starts the hub. After its process has ended, this starts it again with the same database."""
        if not self._proxy:
            addresses = [
                "--ip",
                LOOPBACK,
                "--port",
                self._port,
                "--api-ip",
                LOOPBACK,
                "--api-port",
                self._proxy_port,
            ]
            command = ["configurable-http-proxy", *addresses]
            self._proxy = self._sandbox.processes.start(f"{self._name}-proxy", command, self._environment)
            self._proxy.wait_until(self._proxy_listens)
        self._process = self._start_process()
        with requests.Session() as session:
            session.trust_env = False
            self._process.wait_until(lambda: session.get(f"{self.url}{base_url}hub/health", timeout=5).ok)

    def stop(self) -> None:
        for process in filter(None, (self._process, self._proxy)):
            self._sandbox.processes.stop(process)
        self._proxy = None

    def _start_process(self) -> Process:
        command = [sys.executable, "-m", "jupyterhub"]
        return self._sandbox.processes.start(self._name, command, self._environment, self.folder)

    def _proxy_listens(self) -> bool:
        socket.create_connection((LOOPBACK, self._proxy_port), timeout=1).close()
        return True
