"""Times `gpu-spawner run true`, beside a bare start, stop and removal of a named JupyterLab with that GPU.

The run is a process of its own, so its time includes starting Python. The bare start's does not.
Run it from the checkout: .venv/bin/python -m benchmarks.run [TIMES]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scale import in_turns, timed
from gpu_spawner.sandbox.cluster import Sandbox
from tests.support.hub import running_hub
from tests.support.nodes import t4

POLL_SECONDS = 0.02
CONFIG = """
c.KubeSpawner.cmd = ["jupyterhub-singleuser", "--allow-root"]
c.KubeSpawner.http_timeout = 120
gpu_spawner.configure(c)
"""


def run(hub, token, folder):
    command = [Path(sys.executable).with_name("gpu-spawner"), "run", "--hub", hub.url, "true"]
    environment = {"PATH": os.environ["PATH"], "JUPYTERHUB_API_TOKEN": token}
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def start_and_stop(hub, token, user):
    """A new name each time, as for a run, because a server starts faster in a home that it has used."""
    path = f"/users/{user}/servers/bare-{time.monotonic_ns()}"
    hub.api("POST", path, token, json={"gpu_count": 1}).raise_for_status()
    assert '"ready": true' in hub.api("GET", f"{path}/progress", token).text
    hub.api("DELETE", path, token, json={"remove": True}).raise_for_status()
    while hub.api("GET", f"/users/{user}", token).json()["servers"]:
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    with Sandbox() as sandbox, tempfile.TemporaryDirectory() as folder:
        sandbox.create(t4(cards=2))
        Path(folder, "train.py").write_text("print('hello')\n")
        subprocess.run(["git", "init", "--quiet", folder], check=True)
        with running_hub(sandbox, CONFIG) as hub:
            token = hub.user("ada").token
            ways = lambda: run(hub, token, folder), lambda: start_and_stop(hub, token, "ada")
            for way in ways:  # The first start of Jupyter compiles it.
                way()
            times = int(sys.argv[1]) if sys.argv[1:] else 30
            print(f"Running `true`: {in_turns(times, lambda: timed(ways[0]), lambda: timed(ways[1]))}")
