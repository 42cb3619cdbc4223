"""`gpu-spawner validate`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gpu_spawner.admission.candidates import Drafts
from gpu_spawner.admission.limits import allowance_of
from gpu_spawner.admission.wording import listing
from gpu_spawner.cli.options import (
    check_standard_input,
    plain_errors,
    print_table,
    say,
    site_options,
    site_pod,
)
from gpu_spawner.cli.snapshots import load_snapshot
from gpu_spawner.cli.sources import Source, named_groups, read_source
from gpu_spawner.cli.validate.preview import OFFER_TITLES, Preview
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import describe_place, nearest
from gpu_spawner.files import overrides_in
from gpu_spawner.k8s.documents import InputError

if TYPE_CHECKING:
    from gpu_spawner.hub.offline import OfflineSite

PARTLY_CHECKED = 3
_INSTALL = "Install gpu-spawner's `hub` extra, or run this command in the hub's image."


@click.command()
@click.argument("file")
@click.option(
    "--from",
    "dumps",
    metavar="DUMP",
    multiple=True,
    help="Show what is offered on the nodes in saved `kubectl get nodes,pods -A -o yaml`. May be repeated.",
)
@click.option(
    "--as-group", "groups", metavar="NAME", multiple=True, help="Show it for a member. May be repeated."
)
@click.option("--as-user", "user", metavar="NAME", default="", help="Apply the rules that name this user.")
@click.option("--spawner-class", metavar="MODULE.CLASS", help="Your subclass, if overrides set its traits.")
@site_options
def validate(
    file: str,
    dumps: Sequence[str],
    groups: Sequence[str],
    user: str,
    spawner_class: str | None,
    node_selector: Sequence[str],
    tolerate: Sequence[str],
    priority_class: str,
) -> None:
    """Check a configuration as the hub would. It needs no cluster.

    FILE is a gpu_config, the Helm chart's values, or manifests with the chart's ConfigMap. `-` is standard
    input. The exit status is 0 if it is valid, 1 if it is not, and 3 if its overrides could not be checked.
    """
    check_standard_input(file, *dumps)
    pod = site_pod(node_selector, tolerate, priority_class)
    with plain_errors():
        site = _site(spawner_class)
        source = read_source(file, site.check) if site else read_source(file)
        snapshot = load_snapshot(dumps, None, None, source.config) if dumps else None
    is_checked = _conclude("Standard input" if file == "-" else file, source, site)
    if snapshot or groups or user:
        drafts = site.drafts(pod, source.config, snapshot) if site and snapshot else lambda model: [pod]
        _show(source, user, list(dict.fromkeys(groups)), snapshot, drafts)
    sys.exit(0 if is_checked else PARTLY_CHECKED)


def _site(spawner_class: str | None) -> "OfflineSite | None":
    try:
        from gpu_spawner.hub.offline import OfflineSite
    except ModuleNotFoundError:
        if spawner_class:
            raise InputError(f"--spawner-class needs KubeSpawner. {_INSTALL}") from None
        return None
    return OfflineSite(spawner_class)


def _conclude(name: str, source: Source, site: "OfflineSite | None") -> bool:
    """Returns whether everything was checked."""
    overrides = [describe_place(place) for place in overrides_in(source.config)]
    if overrides and not site:
        say(f"{name} is only partly checked: it takes KubeSpawner to check {listing(overrides)}.")
        say(f"No error was found in the rest. {_INSTALL}")
        return False
    say(f"{name}: gpu_config is valid.")
    if overrides and site:
        say(f"Its overrides were checked against {site.title}.")
    if source.is_values:
        say("The chart's other values are for `helm template` to check.")
    return True


def _show(source: Source, user: str, groups: list[str], snapshot: Snapshot | None, drafts: Drafts) -> None:
    known = named_groups(source.config)
    for group in (group for group in groups if group not in known):
        hint = f" The nearest name is {nearest(group, sorted(known))}." if known else ""
        say(f"No setting names the group {group}.{hint}", err=True)
    who = f"The user {user}" if user else "A user"
    who += f" in {listing(groups)}" if groups else " in no group"
    for allowance in allowance_of(user, groups, source.config).choices(None):
        preview = Preview(source, allowance)
        say(f"\n{who}, with the account {allowance.account}:" if allowance.account else f"\n{who}:")
        if settings := preview.settings():
            print_table(("SETTING", "VALUE", "DECIDED BY"), settings)
        else:
            say("No limit applies.")
        if snapshot:
            say("")
            if offers := preview.offers(snapshot, drafts):
                print_table(OFFER_TITLES, offers)
            else:
                say("No GPUs are on offer.")
            if withheld := preview.withheld(snapshot, drafts):
                say("\n  ".join(["\nNot offered:", *withheld]))
