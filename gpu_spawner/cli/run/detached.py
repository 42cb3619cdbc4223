"""`gpu-spawner runs`."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import click

from gpu_spawner.cli.hub_address import hub_option
from gpu_spawner.cli.options import print_table
from gpu_spawner.cli.run import files
from gpu_spawner.cli.run.failures import RunFailure, ending_by_signal, tell
from gpu_spawner.cli.run.holding import collect, copy_output, visit
from gpu_spawner.cli.run.hub import Hub, Json

_LISTED = ("id", "command", "detached", "began_at", "ended_at", "status", "reason", "message", "server")
_run_argument = click.argument("run_id", metavar="ID")


@click.group(invoke_without_command=True)
@hub_option
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.pass_context
def runs(context: click.Context, hub: str | None, as_json: bool) -> None:
    """List your runs, and get the logs and results of those that are detached."""
    context.obj = hub
    if context.invoked_subcommand:
        return
    found = Hub(hub).runs
    if as_json:
        listed = [{key: run[key] for key in _LISTED} | {"state": _state(run)} for run in found]
        click.echo(json.dumps({"runs": listed}, indent=2))
    elif found:
        print_table(("ID", "BEGAN", "STATE", "RESULT", "COMMAND"), map(_row, found))
    else:
        click.echo("You have no runs.")


def _state(run: Json) -> str:
    if run["ended_at"]:
        return "ended"
    return "waiting" if run["place"] else "starting" if run["server_state"] == "starting" else "running"


def _row(run: Json) -> tuple[str, ...]:
    began = f"{datetime.fromisoformat(run['began_at']).astimezone():%Y-%m-%d %H:%M}"
    result = run["reason"] or "" if run["status"] is None else f"exit {run['status']}"
    return run["id"], began, _state(run), result, run["command"]


def _find(address: str | None, run_id: str, needs_files: bool = False) -> tuple[Hub, Json]:
    hub = Hub(address or click.get_current_context().obj)
    if not (run := next((each for each in hub.runs if each["id"] == run_id), None)):
        raise RunFailure("You have no run with that ID. `gpu-spawner runs` lists yours.")
    if needs_files and not run["detached"]:
        raise RunFailure("That run is not detached, so its output and results go to its own client.")
    return hub, run


@runs.command()
@_run_argument
@hub_option
@click.option("--follow", is_flag=True, help="Go on printing until the run ends.")
def logs(run_id: str, hub: str | None, follow: bool) -> None:
    """Print what a run has printed."""
    with ending_by_signal():
        the_hub, run = _find(hub, run_id, needs_files=True)
        with visit(the_hub, run) as (hold, folder):
            try:
                copy_output(folder, follow=follow and not run["ended_at"])
                return
            except RunFailure:
                if run["ended_at"] or hold.run["server_state"] != "stopped":
                    raise
        # The server stops as soon as the command ends, which may be before its last lines have been read.
        with visit(the_hub, hold.run) as (_, again):
            again.frames_read = folder.frames_read
            copy_output(again, follow=False)


@runs.command()
@_run_argument
@hub_option
@click.option(
    "--output", "outputs", metavar="PATH", multiple=True, help="Bring this back too. May be repeated."
)
@click.option("--keep", is_flag=True, help="Do not remove the run afterwards.")
def fetch(run_id: str, hub: str | None, outputs: Sequence[str], keep: bool) -> None:
    """Print an ended run's log, bring its results into this folder, and remove it.

    It exits with the command's status.
    """
    with ending_by_signal():
        more_outputs = [*map(files.named, outputs)]
        the_hub, run = _find(hub, run_id, needs_files=True)
        if not run["ended_at"]:
            raise RunFailure(
                f"The run has not ended. To follow it: {the_hub.runs_command} logs --follow {run_id}"
            )
        with visit(the_hub, run) as (hold, folder):
            got = collect(folder, run_id, more_outputs)
            if got.unasked:
                tell(f"The run had no --output, but has written to {', '.join(got.unasked)}.")
            if got.unasked or got.missing or not got.is_whole:
                tell(
                    f"The run is kept, with its files in {folder.name}/work on its server.\n"
                    f"  To get more:  {the_hub.runs_command} fetch {run_id} --output PATH\n"
                    f"  To delete it: {the_hub.runs_command} remove {run_id}"
                )
            elif not keep:
                hold.keep = hold.is_left_running = False
    if (status := got.status if run["status"] is None else run["status"]) is None:
        raise RunFailure(f"The command did not finish. {run['message']}", run["reason"])
    sys.exit(status)


@runs.command()
@_run_argument
@hub_option
def stop(run_id: str, hub: str | None) -> None:
    """Stop a run's server. A detached run's log and results can still be fetched."""
    the_hub, run = _find(hub, run_id)
    the_hub.end(run_id, keep=run["detached"])


@runs.command()
@_run_argument
@hub_option
def remove(run_id: str, hub: str | None) -> None:
    """Stop a run, and delete it with its log and its results."""
    with ending_by_signal():
        the_hub, run = _find(hub, run_id)
        if run["detached"]:
            with suppress(RunFailure), visit(the_hub, run) as (hold, _):  # Its volume may be one that stays.
                hold.keep = hold.is_left_running = False
        the_hub.end(run_id, keep=False)
