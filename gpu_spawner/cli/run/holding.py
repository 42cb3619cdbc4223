"""Starts a run's server, keeps the hub from ending it, and reads from it."""

import json
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpu_spawner.cli.run import files
from gpu_spawner.cli.run.failures import RunFailure, tell, with_flags
from gpu_spawner.cli.run.hub import Away, Hub, Json, patiently
from gpu_spawner.cli.run.remote.supervisor import END, STDERR, STDOUT
from gpu_spawner.cli.run.server import RunFolder

LOG = "log"
_REPORTS_PER_SILENCE = 12
_TIDY_SECONDS, _STOP_SECONDS = 5, 60


def report_seconds(run: Json) -> float:
    return float(run["silence_seconds"]) / _REPORTS_PER_SILENCE


class Hold:
    """One use of a run's server. Leaving `server` stops that, unless `is_left_running` has been set."""

    def __init__(self, hub: Hub, run_id: str, keep: bool = False) -> None:
        """With `keep`, the run and its files stay after the stop."""
        self._hub, self.id, self.keep = hub, run_id, keep
        self.is_left_running = self.is_kept = False
        self.run: Json = {}
        self._is_over = threading.Event()

    @contextmanager
    def server(self, body: Json, will_wait: bool = True) -> Iterator[RunFolder]:
        folder = None
        self._hub.check_way_to_servers()
        try:
            self.run = self._hub.start(self.id, body)
            threading.Thread(target=self._keep_reporting, daemon=True).start()
            self._see_start_through(body, will_wait)
            yield (folder := RunFolder(self._hub.url_of(self.run), self._hub.token, self.id, self._check))
        except SystemExit:
            if not self.is_left_running:
                tell("Stopping the server.")
            raise
        finally:
            try:
                if not self.is_left_running:
                    self._end(folder)
            finally:
                self._is_over.set()

    def _keep_reporting(self) -> None:
        while not self._is_over.wait(report_seconds(self.run)):
            with suppress(Away, RunFailure):
                self._hub.report(self.id)

    def _see_start_through(self, body: Json, will_wait: bool) -> None:
        asked_of, told = self.run["hub_process"], {"Server requested"}
        while self.run["server_state"] != "running":
            failed = None
            for event in (
                self._hub.progress(self.run["server"]) if self.run["server_state"] == "starting" else ()
            ):
                message = with_flags(event.get("message", ""))
                if "gpu_place_in_line" in event and not will_wait:
                    raise RunFailure("The GPUs are in use, and --no-wait was given.", "taken")
                if event.get("failed"):
                    failed = RunFailure(message.removeprefix("Spawn failed: "), event.get("reason"))
                elif message not in told and not event.get("ready"):
                    told.add(message)
                    tell(message)
            if failed and failed.reason == "cancelled":
                time.sleep(1.5)  # For a second, the hub takes a server whose start it cancels for ready.
            self.run = patiently(lambda: self._hub.report(self.id))
            is_same_hub = self.run["hub_process"] == asked_of
            if failed and is_same_hub and failed.reason != "cancelled":
                raise failed
            if self.run["server_state"] == "stopped":
                if is_same_hub:
                    raise _ending_of(self.run)
                tell("The hub has restarted. Asking again, which keeps the place in line.")
                self.run = self._hub.start(self.id, body)
                asked_of = self.run["hub_process"]
            elif self.run["server_state"] != "running":
                time.sleep(0.2)
        if not (self.run["has_server"] or self.run["detached"]):
            raise _ending_of(self.run)

    def _check(self) -> None:
        run = self._hub.report(self.id)
        if run["server_state"] == "stopping":
            raise Away("The server is stopping.")
        if run["server_state"] == "stopped" or not (run["has_server"] or run["detached"]):
            self.run = run
            raise _ending_of(run)

    def _end(self, folder: RunFolder | None) -> None:
        try:
            if folder and not self.keep and self.run["server_state"] == "running":
                folder.patience = _TIDY_SECONDS
                with suppress(RunFailure):
                    folder.remove()  # The volume may be one that stays.
        finally:
            try:
                self.is_kept = self._hub.end(self.id, self.keep, _STOP_SECONDS) and self.keep
            except RunFailure as error:
                if self.run:
                    tell(f"{error.message} The hub will stop the server by itself.")


def _ending_of(run: Json) -> RunFailure:
    return RunFailure(with_flags(run["message"] or "The run's server has stopped."), run["reason"])


def copy_output(folder: RunFolder, log: str = LOG, follow: bool = True) -> Json | None:
    """Prints the command's output. Returns how it ended, if it has."""
    streams = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
    for kind, data in folder.frames(log, follow):
        if kind == END:
            ending: Json = json.loads(data)
            if "error" in ending:
                raise RunFailure(f"On the server: {ending['error']}")
            return ending
        if stream := streams.get(kind):
            stream.write(data)
            stream.flush()
    return None


def bring_back(folder: RunFolder, ending: Json, outputs: Sequence[str], run_id: str) -> bool:
    """Returns whether every file that the run has packed has come."""
    if not outputs:
        return True
    for name in ending["missing"]:
        tell(f"The run has made no {name}.")
    return files.unpack(folder.download, Path.cwd(), outputs, ending["sent_at"], run_id)


@contextmanager
def visit(hub: Hub, run: Json) -> Iterator[tuple[Hold, RunFolder]]:
    """The files are on the server's volume, so a server that has stopped starts again, without a GPU."""
    if run["server_state"] == "stopping":
        hub.end(run["id"], keep=True)
    hold = Hold(hub, run["id"], keep=True)
    hold.is_left_running = run["server_state"] in ("starting", "running")
    if not hold.is_left_running:
        tell("Starting the run's server without a GPU, to read its files.")
    with hold.server({"for_files": True}) as folder:
        yield hold, folder


class Collected(NamedTuple):
    status: int | None
    """The command's, if its log has one."""
    is_whole: bool
    missing: list[str]
    unasked: list[str]
    """What a run with no --output has written."""


def collect(folder: RunFolder, run_id: str, more_outputs: Sequence[str] = ()) -> Collected:
    """Prints the rest of an ended run's output, and brings back its results."""
    ending = None
    try:
        ending = copy_output(folder, follow=False)
    except RunFailure as error:
        tell(error.message)
    folder.launch(log := f"pack-{secrets.token_hex(4)}", json.dumps(more_outputs).encode().hex())
    packed = copy_output(folder, log)
    assert packed
    is_whole = bring_back(folder, packed, packed["outputs"], run_id)
    status = ending["status"] if ending else None
    return Collected(status, is_whole, packed.get("missing", []), packed.get("unasked", []))
