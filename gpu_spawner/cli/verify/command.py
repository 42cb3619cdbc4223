"""`gpu-spawner verify`."""

import json
import secrets
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import click

from gpu_spawner.admission.candidates import why_hidden
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.wording import kind_name, listing
from gpu_spawner.cli.options import (
    cluster_options,
    config_option,
    load_with_reservation,
    plain_errors,
    print_table,
    request_of,
    say,
    site_options,
    site_pod,
)
from gpu_spawner.cli.snapshots import read_live
from gpu_spawner.cli.verify.conclusion import Conclusion, conclude
from gpu_spawner.cli.verify.outcomes import Outcome
from gpu_spawner.cli.verify.plan import Planner, Trial
from gpu_spawner.cli.verify.trials import Stopped, TrialRun
from gpu_spawner.gpus.discovery import MODES, Gpu
from gpu_spawner.gpus.probe import DEFAULT_IMAGE, Settings
from gpu_spawner.kube.client import Cluster

_SHARING_HOLD = 20
_TIMEOUT = 300
_SECONDS = click.IntRange(1, 86_400)


@click.command()
@click.option("--model", metavar="MODEL", help="Only offers of this model, matched as gpu_model is.")
@click.option("--mode", type=click.Choice(MODES, case_sensitive=False), help="Only offers in this mode.")
@click.option("--mig-profile", metavar="PROFILE", help="Only these slices, such as 1g.5gb.")
@click.option("--reservation", metavar="NAME", help="Test as a member of this reservation.")
@click.option(
    "--replicas",
    type=click.IntRange(1, 100),
    default=1,
    metavar="N",
    help="Run this many at the same time on one offer, a shared one if any fits, to prove sharing.",
)
@click.option("--start-machines", is_flag=True, help="Let an autoscaler start machines for `pools`.")
@click.option("--namespace", "-n", metavar="NAME", help="Where the pods run.  [default: the current one]")
@click.option(
    "--image", metavar="IMAGE", default=DEFAULT_IMAGE, show_default=True, help="Needs sh and glibc."
)
@click.option(
    "--run-as-user",
    type=click.IntRange(1, 2**31 - 1),
    metavar="UID",
    help="For an image that would run as root.",
)
@click.option(
    "--hold",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"How long each pod keeps its GPU.  [default: {_SHARING_HOLD} with --replicas]",
)
@click.option(
    "--timeout",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"How long the pods may take to start.  [default: {_TIMEOUT}, and a pool's startup]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@config_option
@cluster_options
@site_options
def verify(
    model: str | None,
    mode: str | None,
    mig_profile: str | None,
    reservation: str | None,
    replicas: int,
    start_machines: bool,
    namespace: str | None,
    image: str,
    run_as_user: int | None,
    hold: int | None,
    timeout: int | None,
    as_json: bool,
    config_file: str | None,
    kubeconfig: str | None,
    context: str | None,
    **site: Any,
) -> None:
    """Start a short test pod on each GPU offer, and show which device it saw.

    The pods are placed as users' are, and removed afterwards. Offers that are full are skipped.
    Exits with 1 if a test fails or proves nothing, or if none could be run.
    """
    request, users_pod = request_of(model=model, mode=mode, mig_profile=mig_profile), site_pod(**site)
    with plain_errors():
        config, reserved = load_with_reservation(config_file, reservation or None)
        allowance = Allowance(reservations=frozenset([reserved.name] if reserved else ()))
        cluster = Cluster(kubeconfig, context)
        startup = max((int(pool.startup) for pool in config.pools if start_machines), default=0)
        settings = Settings(
            run=secrets.token_hex(3),
            namespace=namespace or cluster.namespace,
            image=image,
            user_id=run_as_user,
            hold_seconds=hold or (_SHARING_HOLD if replicas > 1 else 0),
            timeout_seconds=timeout or _TIMEOUT + startup,
        )
        run = TrialRun(cluster, settings, _tell)
        run.remove_leftovers()
        snapshot = read_live(cluster, cluster.pods(), config)
        planner = Planner(config.without_floors, users_pod, allowance, settings, start_machines)
        trials = planner.plan(request, replicas, snapshot)
        if request == Request(1) and replicas == 1:
            hidden = [n.name for n in snapshot.running_nodes if why_hidden(n, users_pod, config, allowance)]
            if hidden:
                _tell(f"Not offered, and so not tested: {listing(hidden)}. `gpu-spawner inventory` says why.")
        outcomes, is_clean = _carry_out(run, trials, settings)

    conclusions = [conclude(t, [outcomes[pod["metadata"]["name"]] for pod, _ in t.pods]) for t in trials]
    counts = Counter(each.result for each in conclusions)
    is_ok = is_clean and counts["passed"] > 0 and not (counts["failed"] or counts["unproven"])
    is_simulated = any(pod.simulated for pod in outcomes.values())
    if as_json:
        offers = [each.to_json() for each in conclusions]
        click.echo(json.dumps({"ok": is_ok, "simulated": is_simulated, "offers": offers}, indent=2))
    else:
        _print(conclusions, is_simulated)
    sys.exit(0 if is_ok else 1)


def _tell(news: str) -> None:
    with suppress(OSError):  # The terminal may have been closed, and the pods must still be removed.
        say(news, err=True)


def _carry_out(
    run: TrialRun, trials: Sequence[Trial], settings: Settings
) -> tuple[Mapping[str, Outcome], bool]:
    """Runs the trials, and returns their outcomes and whether every pod was removed."""
    for trial in (trial for trial in trials if trial.pods):
        names = listing(pod["metadata"]["name"] for pod, _ in trial.pods)
        _tell(f"Testing {_title(trial.gpu)} in {settings.namespace} with {names}")
    with _noting_signals() as signals:
        try:
            with suppress(Stopped):
                outcomes = run.run(trials, should_stop=lambda: bool(signals))
        finally:
            if signals:
                _tell("Stopped. Removing the test pods ...")
            if problem := run.clean_up():
                _tell(problem)
    if signals:
        sys.exit(128 + signals[0])
    return outcomes, not problem


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Records signals instead of raising. An exception during a request or the clean-up could leave a pod."""
    noted: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, lambda number, frame: noted.append(number)) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _title(gpu: Gpu) -> str:
    name = f"shared {kind_name(gpu)}" if gpu.mig_profile and gpu.sharing else kind_name(gpu)
    return f"{name} (MPS)" if gpu.sharing == "mps" else name


def _rows(conclusion: Conclusion) -> Iterator[tuple[str, ...]]:
    title = _title(conclusion.gpu)
    if not conclusion.pods:
        yield title, conclusion.result, "-", "-", "-"
    for pod in conclusion.pods:
        seen = listing(map(str, pod.devices)) + (" (simulated)" if pod.simulated and pod.devices else "")
        yield title, pod.result, pod.node or "-", seen or "-", listing(d.id for d in pod.devices) or "-"


def _print(conclusions: Sequence[Conclusion], is_simulated: bool) -> None:
    print_table(("OFFER", "RESULT", "NODE", "DEVICE", "ID"), chain.from_iterable(map(_rows, conclusions)))
    click.echo()
    for each in conclusions:
        if each.result != "passed" or len(each.pods) > 1:
            say(f"{_title(each.gpu)}: {each.result}. {each.message}")
    counts = Counter(each.result for each in conclusions)
    summary = f"Offers: {listing(f'{number} {result}' for result, number in counts.items())}."
    click.echo(f"{summary} Nothing was tested." if counts.keys() == {"skipped"} else summary)
    if is_simulated:
        click.echo("These devices are simulated: this says nothing about real GPUs.")
