"""`gpu-spawner inject`."""

from collections.abc import Sequence

import click

from gpu_spawner.cli.inventory import from_option, load_snapshot
from gpu_spawner.cli.options import cluster_options, config_option, plain_errors, say
from gpu_spawner.core.config import ConfigError, GpuConfig, parse_config
from gpu_spawner.core.documents import InputError, parse_documents
from gpu_spawner.core.policy import Reservation
from gpu_spawner.core.request import MalformedRequest, Request, parse_request, quote
from gpu_spawner.core.wording import listing
from gpu_spawner.core.workloads.admission import reworded
from gpu_spawner.core.workloads.kinds import KINDS, Workload, find_workloads
from gpu_spawner.core.workloads.placement import give_gpu, give_no_gpu, has_container
from gpu_spawner.core.workloads.templates import settle_templates
from gpu_spawner.core.workloads.text import normalized, rewritten
from gpu_spawner.core.workloads.tree import unshared
from gpu_spawner.files import blaming, load_config, read_manifests


@click.command()
@click.argument("file")
@click.option("--model", metavar="MODEL", help="Matched as gpu_model is, such as A100.")
@click.option("--count", metavar="N", help="GPUs for each pod; 1 if left out. 0 takes them away.")
@click.option("--mode", metavar="MODE", help="exclusive, shared or mig.")
@click.option("--mig-profile", metavar="PROFILE", help="Such as 2g.10gb.")
@click.option("--min-memory-gb", metavar="N", help="The smallest GPU that has this much.")
@click.option("--reservation", "reserved", metavar="NAME", help="Run on this reservation's nodes alone.")
@click.option(
    "--container", metavar="NAME", help="The one that gets the GPU. Workloads without it pass through."
)
@from_option
@config_option
@cluster_options
def inject(
    file: str,
    reserved: str | None,
    container: str | None,
    dumps: Sequence[str],
    config_file: str | None,
    kubeconfig: str | None,
    context: str | None,
    **options: str | None,
) -> None:
    """Print the manifests in FILE, with their pods placed on a GPU as the hub would place them.

    For a Pod, Job, CronJob, Deployment, StatefulSet, Notebook, DevWorkspace or devfile, in YAML or JSON.
    `-` is standard input. Nothing in the cluster is changed: pipe the result to `kubectl apply -f -`.
    """
    request = _request(options, reserved)
    if [file, *dumps, config_file].count("-") > 1:
        raise click.UsageError("only one of FILE, --from and --config can be standard input")
    with plain_errors():
        config = load_config(config_file) if config_file or not reserved else _only_reservation(reserved)
        reservation = _reservation(reserved, config) if reserved else None
        with blaming(file):
            text = normalized(read_manifests(file))
            before = parse_documents(text)
            if not any(isinstance(document, dict | list) for document in before):
                raise InputError("it has no Kubernetes objects")
            after = unshared(before)
            workloads, messages = _chosen(list(find_workloads(after)), container)
        snapshot = load_snapshot(dumps, kubeconfig, context, config) if request.count and workloads else None
        templates = []
        with blaming(file):
            for workload in workloads:
                if snapshot:
                    news, needed = give_gpu(workload, request, snapshot, config, reservation, container)
                    messages += news
                    templates += needed
                else:
                    messages += give_no_gpu(workload, config)
            after, added = settle_templates(before, after, templates)
    for message in messages:
        say(message, err=True)
    # As bytes, because kubectl reads UTF-8 whatever the terminal's encoding is.
    click.echo(rewritten(text, before, after, added).encode(errors="backslashreplace"), nl=False)


def _request(options: dict[str, str | None], reserved: str | None) -> Request:
    given = {f"gpu_{key}": value for key, value in options.items() if value and value.strip()}
    if not given and not reserved:
        raise click.UsageError("say which GPU, as with --model A100 or --count 1; --count 0 is for none")
    try:
        return parse_request({"gpu_count": 1, **given})
    except MalformedRequest as error:
        raise click.UsageError(reworded(str(error))) from None


def _only_reservation(name: str) -> GpuConfig:
    """With the taint that `reserve` gives it when it has no configuration either."""
    try:
        return parse_config({"reservations": [{"name": name, "groups": []}]})
    except ConfigError as error:
        raise click.BadParameter(error.problems[0][1], param_hint="--reservation") from None


def _reservation(name: str, config: GpuConfig) -> Reservation:
    for reservation in config.reservations:
        if reservation.name == name:
            return reservation
    known = listing(each.name for each in config.reservations) or "none"
    raise InputError(f"--config has no reservation named {quote(name)}: it has {known}")


def _chosen(workloads: list[Workload], container: str | None) -> tuple[list[Workload], list[str]]:
    """Those to edit, and a message about the rest."""
    if not workloads:
        kinds = listing((kind.name for kind in KINDS), "or")
        return [], [f"Warning: nothing was changed, because there is no {kinds}."]
    others = [each for each in workloads if container and not has_container(each, container)]
    if len(others) == len(workloads):
        titles = listing((each.title for each in others), "or")
        raise InputError(f"there is no container named {quote(container)} in {titles}")
    messages = [f"{each.title}: unchanged, as it has no container {container}." for each in others]
    return [each for each in workloads if each not in others], messages
