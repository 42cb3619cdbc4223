"""The script that runs a command on the server."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from gpu_spawner.cli.run import files
from gpu_spawner.cli.run.remote import supervisor
from gpu_spawner.cli.run.remote.supervisor import END, HEADER, LASTING, READY, STDERR, STDOUT


@pytest.fixture
def supervise(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "input").write_text("sent")
    (folder := tmp_path / "gpu-run-0123abcd").mkdir()
    shutil.copy(supervisor.__file__, folder)
    with (folder / "work.tar.gz").open("wb") as archive:
        files.pack(source, archive)

    def run(script, **job):
        usual = {
            "detach": False,
            "notebook": [],
            "outputs": [],
            "folders": [],
            "other_runs": [],
            "mounts": {},
            "sent_at": 0,
        }
        (folder / "job.json").write_text(json.dumps(usual | {"command": ["sh", "-c", script]} | job))
        line = [sys.executable, "-I", "-S", folder / "supervisor.py", "log"]
        return subprocess.run(line, capture_output=True, text=True, timeout=120), folder

    return run


def read_log(folder, name="log"):
    data, found = (folder / name).read_bytes(), {}
    while data:
        kind, size = HEADER.unpack_from(data)
        found[kind] = found.get(kind, b"") + data[HEADER.size :][:size]
        data = data[HEADER.size + size :]
    return found.get(STDOUT), found.get(STDERR), json.loads(found[END])


def test_a_command_runs_once_and_a_signal_is_its_status_as_in_a_shell(supervise):
    for _ in range(2):
        process, folder = supervise("cat input -; echo err >&2; kill -9 $$")
        assert process.stdout.strip() == READY
    out, err, ending = read_log(folder)
    assert (out, err, ending["status"]) == (b"sent", b"err\n", 137)


def test_only_new_and_changed_files_are_packed(supervise):
    _, folder = supervise(
        "echo 1 > out/new; ln -s new out/link", outputs=[".", "empty"], folders=["out", "empty"]
    )
    with tarfile.open(folder / "results.tar") as tar:
        assert {each.name: each.isfile() for each in tar} == {"out/link": True, "out/new": True}
    assert read_log(folder)[2]["missing"] == ["empty"]


def test_a_large_result_comes_back_without_a_second_copy_on_the_volume(supervise, tmp_path):
    _, folder = supervise("head -c 20000000 /dev/urandom > .big; echo 1 > small", outputs=["."])
    made = {name: (folder / "work" / name).read_bytes() for name in (".big", "small")}
    sizes = {each.stat().st_ino: each.stat().st_size for each in folder.rglob("*")}
    assert sum(sizes.values()) < 21_000_000
    (here := tmp_path / "here").mkdir()
    assert files.unpack(lambda name, file: file.write((folder / name).read_bytes()), here, ["."], 0, "id")
    assert {each.name: each.read_bytes() for each in here.iterdir()} == made


def test_a_fetch_learns_what_a_run_with_no_output_has_written_and_can_ask_for_it(supervise):
    _, folder = supervise(
        "mkdir -p a/__pycache__ .cache out; touch a/__pycache__/x .cache/x out/1 out/2 model"
    )

    def pack(log, *outputs):
        line = [sys.executable, "-I", "-S", folder / "supervisor.py", log, json.dumps(outputs).encode().hex()]
        subprocess.run(line, capture_output=True, check=True)
        return read_log(folder, log)[2]

    assert pack("first")["unasked"] == ["model", "out"]
    assert "unasked" not in pack("second", "out")
    with tarfile.open(folder / "results.tar") as tar:
        assert tar.getnames() == ["out/1", "out/2"]


@pytest.mark.parametrize("mounts", [{}, {"/elsewhere": True}, {"/": True, "{home}": False}])
def test_a_run_is_not_detached_if_its_folder_would_be_lost(supervise, tmp_path, mounts):
    mounts = {path.format(home=tmp_path): lasts for path, lasts in mounts.items()}
    process, folder = supervise("true", detach=True, mounts=mounts)
    assert "is not on a volume that outlasts the server" in process.stderr
    assert not (folder / "log").exists()


@pytest.mark.parametrize(("lasting", "said"), [("data", READY), ("", LASTING + READY)])
def test_it_says_whether_its_own_folder_outlasts_the_server(supervise, tmp_path, lasting, said):
    process, _ = supervise("true", mounts={"/": False, str(tmp_path / lasting): True})
    assert process.stdout.strip() == said


def test_it_removes_the_folders_that_killed_clients_left_long_ago_and_no_others(supervise, tmp_path):
    others = {"aaaaaaaa": (False, 0), "bbbbbbbb": (True, 0), "cccccccc": (False, 2**32), "notes": (False, 0)}
    others["dddddddd"] = (False, 0)  # The hub has kept this one, because its results did not come back.
    for name, (is_detached, changed_at) in others.items():
        (tmp_path / f"gpu-run-{name}").mkdir()
        (job := Path(tmp_path, f"gpu-run-{name}", "job.json")).write_text(json.dumps({"detach": is_detached}))
        os.utime(job, (changed_at, changed_at))
    supervise("true", other_runs=["dddddddd"])
    left = sorted(each.name.removeprefix("gpu-run-") for each in tmp_path.glob("gpu-run-*"))
    assert left == ["0123abcd", "bbbbbbbb", "cccccccc", "dddddddd", "notes"]
