"""`gpu-spawner sharing`."""

import click
from pydantic import TypeAdapter, ValidationError

from gpu_spawner.cli.options import plain_errors
from gpu_spawner.core.fields import ObjectName
from gpu_spawner.core.sharing_manifests import DEFAULT_NAME, DEFAULT_NAMESPACE, printed
from gpu_spawner.files import load_config


def _object_name(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        return value if value is None else TypeAdapter(ObjectName).validate_python(value)
    except ValidationError as error:
        raise click.BadParameter(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


@click.command()
@click.option("--config", "config_file", metavar="FILE", required=True, help="The hub's gpu_config, as YAML.")
@click.option("--name", metavar="NAME", callback=_object_name)
@click.option("--namespace", "-n", metavar="NAME", callback=_object_name)
def sharing(config_file: str, name: str | None, namespace: str | None) -> None:
    """Print the NVIDIA device plugin's ConfigMap for the `sharing` key, and what turns it on."""
    with plain_errors():
        if not (entries := load_config(config_file).sharing):
            raise click.ClickException(f"{config_file} has no `sharing` entries")
        click.echo(printed(entries, name or DEFAULT_NAME, namespace or DEFAULT_NAMESPACE), nl=False)
