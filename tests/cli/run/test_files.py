"""What a run sends, and what it lets back into the working folder."""

import io
import os
import subprocess
import tarfile
import time

import pytest

from gpu_spawner.cli.run import files
from gpu_spawner.cli.run.failures import RunFailure
from tests.support.cluster import eventually


def make(folder, **contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def sent(folder, also=()):
    files.pack(folder, archive := io.BytesIO(), also)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        return sorted(tar.getnames())


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


TREE = {
    ".gitignore": "*.log\ndata/\n",
    ".env": "",
    "a.py": "",
    "a.log": "",
    "data/big": "",
    "sub/.gitignore": "!kept.log\nlocal\n",
    "sub/kept.log": "",
    "sub/local": "",
    "sub/é x": "",
}


def test_a_repository_sends_what_git_does_not_ignore_with_its_inner_repositories(tmp_path):
    make(tmp_path, **TREE, **{"deleted": "", "inner/b.py": ""})
    git(tmp_path, "init")
    git(tmp_path, "add", "deleted")
    git(tmp_path / "inner", "init")
    (tmp_path / "deleted").unlink()
    (tmp_path / "link").symlink_to("/")
    os.mkfifo(tmp_path / "pipe")
    visible = ["a.py", "inner/b.py", "link", "sub/.gitignore", "sub/kept.log", "sub/é x"]
    assert sent(tmp_path) == [".env", ".gitignore", *visible]
    assert sent(tmp_path / "sub") == [".gitignore", "kept.log", "é x"]


def test_a_folder_that_its_repository_ignores_is_sent_as_one_outside_it(tmp_path):
    make(tmp_path, **TREE, **{"logs/a.log": ""})
    git(tmp_path, "init")
    assert (sent(tmp_path / "data"), sent(tmp_path / "logs")) == (["big"], [])


def test_another_folder_keeps_its_hidden_files_too_and_still_sends_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    make(tmp_path, **TREE, **{"data/n.ipynb": "", ".ssh/key": "", "gpu-run-0123abcd/log": ""})
    assert sent(tmp_path, ["data/n.ipynb"]) == ["a.py", "data/n.ipynb", "sub/kept.log", "sub/é x"]


def test_a_folder_that_is_too_large_is_refused_with_where_its_weight_is(tmp_path):
    make(tmp_path, **{"a.py": "a", "checkpoints/1": ""})
    os.truncate(tmp_path / "checkpoints/1", files.MOST_BYTES)
    with pytest.raises(RunFailure, match=r"more than 100 MB .* is in checkpoints, a\.py"):
        sent(tmp_path)


def results(*names, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, "/", 0o4777
            member.size = 3 * (kind == tarfile.REGTYPE)
            tar.addfile(member, io.BytesIO(b"new"))
    return lambda name, file: file.write({"results.tar": archive.getvalue()}[name])


def everything_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("output", "name"),
    [
        (".", "../escaped"),
        (".", "{outside}/escaped"),
        (".", "link/escaped"),
        (".", ".git/hooks/pre-commit"),
        ("out", "out/../train.py"),
        ("out", "outside"),
    ],
)
def test_a_result_stays_inside_the_folder_and_its_output(tmp_path, output, name):
    (folder := tmp_path / "work").mkdir()
    (folder / "link").symlink_to(tmp_path)
    assert not files.unpack(results(name.format(outside=tmp_path)), folder, [output], time.time(), "id")
    assert everything_in(tmp_path) == {}


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_plain_files_come_back(tmp_path, kind):
    assert not files.unpack(results("out", kind=kind), tmp_path, ["out"], time.time(), "id")
    assert list(tmp_path.iterdir()) == []


def test_a_newer_file_stays_and_gets_the_result_beside_it(tmp_path, capsys):
    make(tmp_path, **{"best.txt": "best", "older.txt": "old"})
    sent_at = (tmp_path / "older.txt").stat().st_ctime
    eventually(
        lambda: make(tmp_path, **{"same.txt": "new"}) or (tmp_path / "same.txt").stat().st_ctime > sent_at
    )
    make(tmp_path, **{"newer.txt": "mine", "newer.run-id.txt": "taken"})
    (tmp_path / "best.txt").rename(tmp_path / "moved.txt")
    download = results("older.txt", "newer.txt", "moved.txt", "same.txt", "a/b")
    assert files.unpack(download, tmp_path, ["."], sent_at, "id")
    assert everything_in(tmp_path) == {
        "older.txt": "new",
        "newer.txt": "mine",
        "newer.run-id.txt": "taken",
        "newer.run-id-2.txt": "new",
        "moved.txt": "best",
        "moved.run-id.txt": "new",
        "same.txt": "new",
        "a/b": "new",
    }
    assert "newer.txt has changed here since the run began" in capsys.readouterr().err
    assert (tmp_path / "a/b").stat().st_mode & 0o4100 == 0o100
