"""`gpu-spawner sharing`."""

import click
from pydantic import TypeAdapter, ValidationError

from gpu_spawner.admission.wording import printable
from gpu_spawner.cli.gpu_operator.installation import Installation
from gpu_spawner.cli.gpu_operator.manifests import DEFAULT_NAME, DEFAULT_NAMESPACE, printed
from gpu_spawner.cli.options import check_standard_input, cluster_options, plain_errors, say
from gpu_spawner.cli.sharing.applying import carry_out, read_installation
from gpu_spawner.cli.sharing.diff import describe
from gpu_spawner.cli.sharing.harm import check_harmless
from gpu_spawner.cli.sharing.plan import Plan, make_plan
from gpu_spawner.cli.sources import read_config
from gpu_spawner.config.fields import ObjectName
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.kube.client import Cluster

_COLORS = {"+": "green", "-": "red"}


def _object_name(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        return value if value is None else TypeAdapter(ObjectName).validate_python(value)
    except ValidationError as error:
        raise click.BadParameter(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


@click.command()
@click.option("--config", "config_file", metavar="FILE", required=True, help="The hub's gpu_config, as YAML.")
@click.option(
    "--name",
    metavar="NAME",
    callback=_object_name,
    help=f"The ConfigMap's name. Default: {DEFAULT_NAME}, or with --apply the one in use.",
)
@click.option(
    "--namespace",
    "-n",
    metavar="NAME",
    callback=_object_name,
    help=f"The GPU Operator's namespace. Default: {DEFAULT_NAMESPACE}, or with --apply its real one.",
)
@click.option("--apply", is_flag=True, help="Show the difference from the cluster, ask, and change it.")
@click.option("--dry-run", is_flag=True, help="With --apply: show what would be done, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="With --apply: do not ask for confirmation.")
@cluster_options
def sharing(
    config_file: str,
    name: str | None,
    namespace: str | None,
    apply: bool,
    dry_run: bool,
    yes: bool,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Share NVIDIA cards by time-slicing, MPS or MIG, as the `sharing` key says.

    Prints the device plugin's ConfigMap and, in comments, what turns it on; this needs no cluster.
    To turn sharing off, remove entries or write `sharing: []`, and use --apply.
    """
    if (dry_run or yes) and not apply:
        raise click.UsageError("--dry-run and --yes go with --apply")
    if not config_file:  # An unset shell variable must not turn all sharing off.
        raise click.BadParameter("give the file's path", param_hint="--config")
    check_standard_input(config_file, will_ask=apply and not (dry_run or yes))
    with plain_errors():
        if apply:
            _apply(config_file, Cluster(kubeconfig, context), name, namespace, dry_run, yes)
        else:
            _print(config_file, name or DEFAULT_NAME, namespace or DEFAULT_NAMESPACE)


def _apply(
    config_file: str, cluster: Cluster, name: str | None, namespace: str | None, dry_run: bool, yes: bool
) -> None:
    installation = read_installation(cluster, name, namespace)
    config, plan = _propose(config_file, installation)
    if plan.is_empty:
        click.echo("The cluster is like this already. Nothing was changed.", err=True)
        return
    check_harmless(plan, installation, config.resources)
    if dry_run:
        click.echo("Nothing was changed.", err=True)
        return
    if not yes:
        click.confirm(f"\nApply these changes at {cluster.host}?", abort=True, err=True)
        installation = read_installation(cluster, name, namespace)
        if make_plan(config.sharing, installation) != plan:
            raise InputError("the cluster has changed meanwhile, so nothing was done: run this again")
        check_harmless(plan, installation, config.resources)
    for step in carry_out(plan, cluster, installation):
        click.echo(f"Done: {step}", err=True)
    click.echo("`gpu-spawner inventory` shows the new offers once the plugin has reported them.", err=True)


def _print(config_file: str, name: str, namespace: str) -> None:
    if not (entries := read_config(config_file).sharing):
        raise click.ClickException(
            f"{config_file} has no `sharing` entries: add one, or turn sharing off with --apply"
        )
    click.echo(printed(entries, name, namespace), nl=False)


def _propose(config_file: str, installation: Installation) -> tuple[GpuConfig, Plan]:
    def check(config: GpuConfig) -> None:
        """Plans while the file is loaded, so that an entry the cluster cannot apply is reported with its
        line.
        """
        # It may be the wrong file, or the empty output of a failed command.
        if "sharing" not in config.model_fields_set:
            raise InputError("it has no `sharing` key: to turn all sharing off, write `sharing: []`")
        make_plan(config.sharing, installation)

    config = read_config(config_file, check)
    plan = make_plan(config.sharing, installation)
    if not plan.is_empty:
        for line in describe(plan, installation):
            click.secho(printable(line), fg=_COLORS.get(line[0]))
    for note in plan.notes:
        say(note, err=True)
    return config, plan
