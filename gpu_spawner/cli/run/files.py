"""Packs the working folder, and puts the results that come back into it."""

import filecmp
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

from gpu_spawner.cli.run.failures import RunFailure, tell
from gpu_spawner.cli.run.remote.supervisor import APART, FOLDER_PREFIX

MOST_BYTES, MOST_FILES = 100 * 10**6, 20_000

Download = Callable[[str, IO[bytes]], object]
"""Writes the file of that name in the run's folder on its server."""


def inside(folder: Path, path: str) -> str:
    """The path, relative to the folder and with slashes. Raises ValueError if it leads out."""
    relative = Path(os.path.normpath(folder / path)).relative_to(folder)
    (folder / relative).resolve().relative_to(folder.resolve())
    return relative.as_posix()


def named(path: str) -> str:
    """A path from the command line, as `inside` gives it."""
    try:
        return inside(Path.cwd(), path)
    except ValueError:
        raise RunFailure(f"{path} is not inside the working folder.") from None


def pack(folder: Path, archive: IO[bytes], also: Iterable[str] = ()) -> str:
    """Returns how much it has packed, in words."""
    sizes: dict[str, int] = {}
    for path in _not_ignored(folder):
        sizes[path.relative_to(folder).as_posix()] = path.lstat().st_size
        if len(sizes) > MOST_FILES:
            break
    sizes |= {name: (folder / name).stat().st_size for name in also}
    if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
        weights: Counter[str] = Counter()
        for name, size in sizes.items():
            weights[name.partition("/")[0]] += 1 if len(sizes) > MOST_FILES else size
        raise RunFailure(
            f"The folder has more than {_size(MOST_BYTES)} or {MOST_FILES:,} files to send. Most of it is in "
            f"{', '.join(name for name, _ in weights.most_common(3))}. List what can stay in .gitignore."
        )
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for name in sizes:
            tar.add(folder / name, name, recursive=False, filter=_without_owner)
    return f"{_files(len(sizes))} ({_size(sum(sizes.values()))})"


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _not_ignored(folder: Path) -> Iterator[Path]:
    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        english = os.environ | {"LC_ALL": "C"}
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, env=english)

    listed = shutil.which("git") and git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    # A folder that its repository ignores as a whole, such as one for scratch work, is no part of that.
    if (
        not listed
        or b"not a git repository" in listed.stderr
        or (not listed.stdout and git("check-ignore", ".").stdout)
    ):
        yield from _walk(folder, [])
        return
    if listed.returncode:
        raise RunFailure(f"Git cannot list the folder: {listed.stderr.decode(errors='replace').strip()}")
    for name in filter(None, listed.stdout.split(b"\0")):
        path = folder / os.fsdecode(name)
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():  # a submodule
            yield from _not_ignored(path)


def _walk(folder: Path, rules: list[tuple[Path, Any]]) -> Iterator[Path]:
    """Outside a repository, this may be a home folder, whose hidden files are keys and caches."""
    if (ignore := folder / ".gitignore").is_file():
        from pathspec import GitIgnoreSpec  # It is slow to import, and seldom needed.

        rules = [(folder, GitIgnoreSpec.from_lines(ignore.read_text(errors="replace").splitlines())), *rules]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        verdicts = (
            spec.check_file(path.relative_to(top).as_posix() + "/" * is_folder) for top, spec in rules
        )
        is_ignored = next((each.include for each in verdicts if each.include is not None), False)
        if is_ignored or path.name.startswith((".", FOLDER_PREFIX)):
            continue
        if is_folder:
            yield from _walk(path, rules)
        elif path.is_symlink() or path.is_file():
            yield path


def unpack(download: Download, folder: Path, outputs: Sequence[str], sent_at: float, run_id: str) -> bool:
    """Takes only plain files that are under an output. Returns whether it has taken all that came."""
    taken, is_whole = 0, True
    try:
        with _results(download, folder) as tar:
            for member in tar:
                if member.isfile() and _is_wanted(member.name, folder, outputs):
                    fill = partial(_copy_member, tar, member, download)
                    _write(fill, folder / member.name, member.mode, sent_at, run_id)
                    taken += 1
                else:
                    is_whole = False
                    tell(f"Left out {member.name}, which is no plain file of an output in this folder.")
    except tarfile.TarError as error:
        raise RunFailure(f"The results are damaged: {error}") from None
    tell(f"Brought back {_files(taken)}.")
    return is_whole


@contextmanager
def _results(download: Download, folder: Path) -> Iterator[tarfile.TarFile]:
    with tempfile.TemporaryFile(dir=folder) as archive:  # Not in /tmp, which is often in memory.
        download("results.tar", archive)
        archive.seek(0)
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            yield tar


def _copy_member(tar: tarfile.TarFile, member: tarfile.TarInfo, download: Download, file: IO[bytes]) -> None:
    if name := member.pax_headers.get(APART):
        download(quote(name, safe=""), file)
    else:
        source = tar.extractfile(member)
        assert source
        shutil.copyfileobj(source, file)


def _is_wanted(name: str, folder: Path, outputs: Sequence[str]) -> bool:
    try:
        real = (folder / name).resolve().relative_to(folder.resolve())
        is_plain = inside(folder, name) == name
    except (ValueError, RuntimeError):
        return False
    # Git would run a hook that came back.
    is_gits = ".git" in map(str.lower, (*real.parts, *PurePosixPath(name).parts))
    return is_plain and not is_gits and any(PurePosixPath(name).is_relative_to(each) for each in outputs)


def _write(fill: Callable[[IO[bytes]], None], path: Path, mode: int, sent_at: float, run_id: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        # A file is never half written, and gets the user's umask.
        (new := Path(scratch, "new")).touch(0o777 if mode & 0o100 else 0o666)
        with new.open("wb") as file:
            fill(file)
        if path.is_file() and filecmp.cmp(path, new, shallow=False):
            return
        # A file that has been moved here keeps its old `st_mtime`.
        if path.is_dir() or (path.exists() and max(path.stat().st_mtime, path.stat().st_ctime) > sent_at):
            names = (path.with_stem(f"{path.stem}.run-{run_id}{f'-{n}' * (n > 1)}") for n in count(1))
            beside = next(each for each in names if not os.path.lexists(each))
            tell(f"{path.name} has changed here since the run began, so the run's copy is {beside}.")
            path = beside
        new.replace(path)


def _files(number: int) -> str:
    return f"{number:,} file{'s' * (number != 1)}"


def _size(number: int) -> str:
    return f"{number / 10**6:.0f} MB" if number >= 10**6 else f"{-(-number // 1000)} kB"
