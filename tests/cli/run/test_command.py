"""What `gpu-spawner run` decides before it asks a hub."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.cli.run.command import spawn_options
from gpu_spawner.sandbox.processes import LOOPBACK, free_port


@pytest.mark.parametrize(
    ("flags", "profile", "will_wait", "expected"),
    [
        ({}, None, True, {"gpu_wait": True}),
        ({"count": "0"}, None, False, {"gpu_count": "0"}),
        ({"duration": "2h", "borrow": False}, None, False, {"gpu_duration": "2h", "gpu_count": 1}),
        (
            {"model": "t4", "borrow": True},
            "big",
            False,
            {"gpu_model": "t4", "gpu_borrow": True, "profile": "big"},
        ),
        ({"account": "lab"}, "big", False, {"gpu_account": "lab", "gpu_wait": True, "profile": "big"}),
    ],
)
def test_the_options_of_the_spawn(flags, profile, will_wait, expected):
    assert spawn_options(flags, profile, will_wait) == expected


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        ("", "a", "Say what to run"),
        ("--modle t4 true", "a", "No such option"),
        ("true", "a", "Give the hub's address with --hub."),
        ("--hub jupyter true", "a", "--hub must be an address"),
        ("--hub {hub} true", "", "`servers!user access:servers!user` at {hub}/hub/token"),
        ("--hub {hub} true", "a", "Cannot reach {hub}/hub/api/gpu/runs"),
        ("--output ../up true", "a", "../up is not inside the working folder."),
        ("--output /etc true", "a", "/etc is not inside the working folder."),
        ("absent.ipynb", "a", "There is no notebook absent.ipynb."),
        ("a.ipynb --model t4", "a", "Put the options before it."),
    ],
)
def test_its_own_failures_have_a_status_of_their_own(tmp_path, monkeypatch, arguments, token, words):
    monkeypatch.chdir(tmp_path)
    hub = f"http://{LOOPBACK}:{free_port()}"
    environment = {"JUPYTERHUB_API_TOKEN": token, "JUPYTERHUB_API_URL": None}
    result = CliRunner().invoke(main, ["run", *arguments.format(hub=hub).split()], env=environment)
    assert (result.exit_code, result.stdout) == (125, "")
    assert words.format(hub=hub) in result.stderr


def test_it_imports_neither_the_hub_nor_kubernetes():
    code = "import sys; from gpu_spawner.cli import main; main.commands['run']; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"jupyterhub", "jupyter_server", "kubernetes", "pydantic"} & set(modules.split())
