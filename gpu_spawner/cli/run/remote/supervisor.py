"""Runs a run's command, and writes its output to a log that the client reads through Jupyter Server.

The client starts it in a terminal, as `supervisor.py LOG` for the command or `supervisor.py LOG OUTPUTS` for
the results alone. OUTPUTS adds to the job's own, and is a JSON list in hexadecimal, which no shell alters.
A log is a series of frames: a kind, a length, and that many bytes.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

HEADER = struct.Struct(">BI")
PULSE, STDOUT, STDERR, END = range(4)
PULSE_SECONDS = 10
READY, LASTING = "[the run has begun]", "[its files outlast the server]"
FOLDER_PREFIX = "gpu-run-"
OWN_FAILURE = 125
APART = "gpu-spawner.apart"
"""In the results' archive, the header of an empty member that names the file which has its content."""
_APART_BYTES = 2**24
_STALE_SECONDS = 86400
_HERE = Path(__file__).absolute().parent
_WORK = _HERE / "work"


class Log:
    def __init__(self, path: Path) -> None:
        self.path, self._file, self._lock = path, path.open("xb"), threading.Lock()
        self.write(PULSE)

    def write(self, kind: int, data: bytes = b"") -> None:
        with self._lock:
            self._file.write(HEADER.pack(kind, len(data)) + data)
            self._file.flush()
            if kind == END:
                os.fsync(self._file.fileno())


def main(log_name: str, more_outputs: str = "") -> None:
    job, jupyter = json.loads((_HERE / "job.json").read_text()), os.getppid()
    is_lasting = _is_lasting(job["mounts"])
    ready = LASTING * is_lasting + READY
    if (_HERE / log_name).exists():  # The client got no answer the first time.
        print(ready)
        return
    is_detached = job["detach"] and not more_outputs
    if is_detached:
        if not is_lasting:
            home = _HERE.resolve().parent
            sys.exit(f"{home} is not on a volume that outlasts the server, so the results would be lost.")
        try:
            _report(job)
        except OSError as error:
            sys.exit(f"The server cannot reach the hub, so it could not stop itself: {error}")
    log = Log(_HERE / log_name)
    print(ready, flush=True)
    # The parent stays in the terminal, where it shows that the server is in use. The child outlasts a
    # terminal that Jupyter culls.
    if os.fork():
        os.wait()
        return
    os.setsid()
    for number in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    _repeat(PULSE_SECONDS, lambda: log.write(PULSE))
    if is_detached:
        _repeat(job["report_seconds"], lambda: _report(job))
    outputs = job["outputs"] + (json.loads(bytes.fromhex(more_outputs)) if more_outputs else [])
    ending: dict[str, Any] = {"sent_at": job["sent_at"], "outputs": outputs, "status": OWN_FAILURE}
    try:
        if not more_outputs:
            _unpack(job)
            ending["status"] = _run(job, log, jupyter)
        elif outputs == job["notebook"][1:]:  # Its user may have forgotten --output.
            ending["unasked"] = _written_besides(outputs)
        if outputs and not is_detached:
            ending["missing"] = _pack(outputs)
    except Exception as error:
        ending["error"] = f"{type(error).__name__}: {error}"
    if not _is_alive(jupyter):  # The command was cut short, so it has no status of its own.
        return
    with suppress(OSError):
        log.write(END, json.dumps(ending).encode())
    while is_detached and _is_alive(jupyter):
        with suppress(Exception):
            _report(job, status=ending["status"])
            return
        time.sleep(2)


def _repeat(seconds: float, action: Any) -> None:
    def loop() -> None:
        while True:
            time.sleep(seconds)
            with suppress(Exception):
                action()

    threading.Thread(target=loop, daemon=True).start()


def _is_lasting(mounts: dict[str, bool]) -> bool:
    above = [path for path in mounts if Path(path).resolve() in _HERE.resolve().parents]
    return bool(above and mounts[max(above, key=len)])


def _report(job: dict[str, Any], **body: int) -> None:
    import ssl  # These two take as long as the rest of the script's start, and most runs need neither.
    import urllib.request

    env = os.environ
    context = ssl.create_default_context(cafile=env.get("JUPYTERHUB_SSL_CLIENT_CA") or None)
    if env.get("JUPYTERHUB_SSL_CERTFILE"):
        context.load_cert_chain(env["JUPYTERHUB_SSL_CERTFILE"], env["JUPYTERHUB_SSL_KEYFILE"])
    request = urllib.request.Request(
        f"{env['JUPYTERHUB_API_URL'].rstrip('/')}/gpu/runs/{job['id']}",
        json.dumps(body).encode(),
        {"Authorization": f"token {env['JUPYTERHUB_API_TOKEN']}"},
    )
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    urllib.request.build_opener(*handlers).open(request, timeout=20).close()


def _unpack(job: dict[str, Any]) -> None:
    # Where servers share a volume, a client that was killed has left its folder there.
    for other in _HERE.parent.glob(FOLDER_PREFIX + "[0-9a-f]" * 8):
        with suppress(OSError, ValueError, LookupError):
            is_stale = max(each.lstat().st_mtime for each in other.iterdir()) < time.time() - _STALE_SECONDS
            its_job = other / "job.json"
            is_detached = (
                its_job.exists() and json.loads(its_job.read_text())["detach"]
            )  # maybe on another hub
            if is_stale and not is_detached and other.name[len(FOLDER_PREFIX) :] not in job["other_runs"]:
                shutil.rmtree(other)
    _WORK.mkdir()
    with tarfile.open(_HERE / "work.tar.gz") as archive:
        archive.extraction_filter = lambda member, path: member  # They are the user's own files.
        archive.extractall(_WORK)
        sent = {each.name: _version(_WORK / each.name) for each in archive if each.isfile()}
    for folder in job["folders"]:
        (_WORK / folder).mkdir(parents=True, exist_ok=True)
    (_HERE / "sent.json").write_text(json.dumps(sent))
    (_HERE / "work.tar.gz").unlink()


def _version(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns]


def _run(job: dict[str, Any], log: Log, jupyter: int) -> int:
    command = job["command"]
    if job["notebook"]:
        # Jupyter Server's own Python has nbclient, whichever one is first on the PATH.
        python = os.fsdecode(Path(f"/proc/{jupyter}/cmdline").read_bytes().partition(b"\0")[0])
        python = python if Path(python).name.startswith("python") else sys.executable
        command = [python, str(_HERE / "execute_notebook.py"), *job["notebook"]]
    try:
        process = subprocess.Popen(
            command,
            cwd=_WORK,
            env={"PYTHONUNBUFFERED": "1", **os.environ, "PWD": str(_WORK)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        log.write(STDERR, os.fsencode(f"{command[0]}: {error.strerror}\n"))
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        _copy_output(process, log, jupyter)
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    status = process.wait()
    return status if status >= 0 else 128 - status


def _copy_output(process: subprocess.Popen[bytes], log: Log, jupyter: int) -> None:
    """What the command leaves in the background may keep the pipes open, and must not keep the GPU."""
    assert process.stdout
    assert process.stderr
    pipes = {process.stdout.fileno(): STDOUT, process.stderr.fileno(): STDERR}
    ended_at = float("inf")
    while _is_alive(jupyter) and log.path.exists():
        if process.poll() is not None:
            ended_at = min(ended_at, time.monotonic())
        is_late = time.monotonic() > ended_at + 1
        for pipe in select.select(list(pipes), [], [], 0.2 if pipes else 0.01)[0]:
            if data := os.read(pipe, 1 << 20):
                log.write(pipes[pipe], data)
            else:
                del pipes[pipe]
        if is_late or (not pipes and process.poll() is not None):
            return


def _is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def _pack(outputs: list[str]) -> list[str]:
    """Packs the files that are new or changed. Returns the outputs that have no file."""
    found = {each: _files_at(_WORK / each) for each in outputs}
    with tarfile.open(_HERE / "results.tar", "w", dereference=True) as archive:
        for number, name in enumerate(_written({path for paths in found.values() for path in paths})):
            member = archive.gettarinfo(_WORK / name, name)
            # The volume may have no room for a second copy of a checkpoint.
            if member.size >= _APART_BYTES and _link(_WORK / name, _HERE / f"result-{number}"):
                member.size, member.pax_headers = 0, {APART: f"result-{number}"}
            with (_WORK / name).open("rb") as file:
                archive.addfile(member, file)
    return [each for each in outputs if not found[each]]


def _link(path: Path, link: Path) -> bool:
    """Jupyter would not serve a hidden file under its own name. Some file systems have no hard links."""
    try:
        link.unlink(missing_ok=True)
        os.link(path.resolve(), link)
    except OSError:
        return False
    return True


def _written(paths: Iterable[Path]) -> list[str]:
    sent = json.loads((_HERE / "sent.json").read_text())
    names = {str(path.relative_to(_WORK)): path for path in paths}
    return sorted(name for name, path in names.items() if sent.get(name) != _version(path))


def _written_besides(outputs: list[str]) -> list[str]:
    """The first few files and folders at the top that the command has written to, apart from caches."""
    paths = [Path(name).parts for name in _written(_files_at(_WORK)) if name not in outputs]
    tops = {parts[0] for parts in paths if not any(each.startswith((".", "__pycache__")) for each in parts)}
    return sorted(tops)[:5]


def _files_at(top: Path) -> list[Path]:
    below = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return [path for path in (top, *below) if path.is_file()]


if __name__ == "__main__":
    main(*sys.argv[1:])
