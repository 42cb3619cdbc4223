"""The options of `gpu-spawner inject`, and its steps from reading the file to printing it."""

from collections.abc import Sequence
from typing import Any

import click

from gpu_spawner.cli.gpu_options import gpu_options
from gpu_spawner.cli.inject.kinds import Workload, find_uneditable, find_workloads
from gpu_spawner.cli.inject.output import normalized, rewritten
from gpu_spawner.cli.inject.placement import give_gpu, give_no_gpu
from gpu_spawner.cli.inject.receivers import choose_likely, choose_named
from gpu_spawner.cli.inject.templates import settle_templates
from gpu_spawner.cli.options import (
    check_standard_input,
    cluster_options,
    config_option,
    load_with_reservation,
    plain_errors,
    request_of,
    say,
)
from gpu_spawner.cli.snapshots import from_option, load_snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.files import blaming, read_manifests
from gpu_spawner.k8s.documents import InputError, parse_documents
from gpu_spawner.k8s.tree import unshared


@click.command()
@click.argument("file")
@gpu_options("GPUs for each pod; 1 if left out. 0 takes them away.")
@click.option("--reservation", "reserved", metavar="NAME", help="Run on this reservation's nodes alone.")
@click.option(
    "--container",
    "containers",
    metavar="NAME",
    multiple=True,
    help="One that gets the GPU; also OBJECT/NAME or ROLE/NAME. May be repeated. Other pods pass through.",
)
@from_option
@config_option
@cluster_options
def inject(
    file: str,
    reserved: str | None,
    containers: Sequence[str],
    dumps: Sequence[str],
    config_file: str | None,
    kubeconfig: str | None,
    context: str | None,
    **options: str | None,
) -> None:
    """Print the manifests in FILE, with their pods placed on a GPU as the hub would place them.

    For a Pod, a devfile, or any object with pod templates, such as a Job or a RayCluster, in YAML or JSON.
    `-` is standard input. Nothing in the cluster is changed: pipe the result to `kubectl apply -f -`.
    """
    if not reserved and not any(value and value.strip() for value in options.values()):
        raise click.UsageError("say which GPU, as with --model A100 or --count 1; --count 0 is for none")
    request = request_of(**options)
    check_standard_input(file, *dumps, config_file)
    with plain_errors():
        config, reservation = load_with_reservation(config_file, reserved or None)
        with blaming(file):
            text = normalized(read_manifests(file))
            before = parse_documents(text)
            if not any(isinstance(document, dict | list) for document in before):
                raise InputError("it has no Kubernetes objects")
            after = unshared(before)
            workloads, messages = _chosen(after, list(filter(None, containers)), request.count, config)
        snapshot = load_snapshot(dumps, kubeconfig, context, config) if request.count and workloads else None
        templates = []
        with blaming(file):
            for workload, container in workloads:
                if snapshot:
                    news, needed = give_gpu(workload, request, snapshot, config, reservation, container)
                    messages += news
                    templates += needed
                else:
                    messages += give_no_gpu(workload, config)
            after, added = settle_templates(before, after, templates)
            output = rewritten(text, before, after, added)
    for message in messages:
        say(message, err=True)
    # The output is written as bytes, because kubectl reads UTF-8 whatever the terminal's encoding is.
    click.echo(output.encode(errors="backslashreplace"), nl=False)


def _chosen(
    documents: Sequence[Any], containers: Sequence[str], count: int, config: GpuConfig
) -> tuple[list[tuple[Workload, str | None]], list[str]]:
    """The workloads to edit, each with its container, and messages about the rest."""
    workloads, uneditable = list(find_workloads(documents)), list(find_uneditable(documents))
    for title in uneditable:  # this is printed at once, because it may explain an error below
        say(f"Warning: {title}: unchanged. It seems to run pods, but has no pod template to edit.", err=True)
    if not workloads:
        return [], ["Warning: nothing was changed, because there is no Pod, pod template or devfile."]
    if not (containers or count):
        return [(each, None) for each in workloads], []
    choice = (
        choose_named(workloads, containers)
        if containers
        else choose_likely(workloads, config, bool(uneditable))
    )
    return choice.chosen, choice.messages
