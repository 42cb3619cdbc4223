"""The public names. More may be added, and none of these may go."""

import inspect
from functools import reduce
from importlib.metadata import entry_points

import click
import pytest

import gpu_spawner
from gpu_spawner.admission.request import REQUEST_KEYS
from gpu_spawner.cli import main
from gpu_spawner.config.schema import GpuConfig, section_in
from gpu_spawner.hub.routes import ROUTES
from gpu_spawner.lab.routes import routes

CONFIG_KEYS = {
    "": "tolerate keep_cpu_tolerations watch models pod resources limits reservations pools max_wait "
    "max_waiting ledger_url sharing idle model_label accounts hold_for warn_before",
    "models": "label description override images per_gpu price_per_hour",
    "models.per_gpu": "cpu memory",
    "pod": "runtime_class shm_size override scheduler allow_host_ipc images",
    "pod.scheduler": "kind queue group_queues",
    "limits": "groups users max_gpus models modes default_gpus group_max_gpus gpu_hours_per_week "
    "max_duration default_duration",
    "reservations": "name groups taint node_selector lend",
    "accounts": "budget_per_month",
    "pools": "model per_node node_selector max_nodes startup resource mode mig_profile memory_gb taints "
    "sharing",
    "sharing": "name model node_selector strategy replicas mig_layout rename fail_requests_greater_than_one",
    "idle": "stop_after warn_before exempt_groups only_when_needed dry_run",
}
CLUSTER = "--config --kubeconfig --context"
SITES_POD = "--priority-class --node-selector --tolerate"
KIND = "--model --mode --mig-profile --reservation"
FLAGS = {
    "check": "--framework --timeout --json",
    "demo": "--port --password --config --from",
    "doctor": f"{CLUSTER} {SITES_POD} --namespace -n --service-account --json",
    "inject": f"{CLUSTER} {KIND} FILE --count --min-memory-gb --container --from",
    "inventory": f"{CLUSTER} {SITES_POD} --from --json",
    "release": "",
    "reserve": f"{CLUSTER} {SITES_POD} NAME --model --gpus --mode --release --list --dry-run --yes -y",
    "run": "COMMAND --hub --model --count --mode --mig-profile --min-memory-gb --profile --duration --borrow "
    "--account --no-wait --output --detach --dry-run --json",
    "runs": "--hub --json",
    "runs fetch": "RUN_ID --hub --output --keep",
    "runs logs": "RUN_ID --hub --follow",
    "runs remove": "RUN_ID --hub",
    "runs stop": "RUN_ID --hub",
    "sharing": f"{CLUSTER} --name --namespace -n --apply --dry-run --yes -y",
    "usage": "--hub --ledger --by --since --until --json --csv --excel",
    "validate": f"{SITES_POD} FILE --from --as-group --as-user --spawner-class",
    "verify": f"{CLUSTER} {SITES_POD} {KIND} --replicas --start-machines --namespace -n --image "
    "--run-as-user --hold --timeout --json",
}


def missing(names, found):
    return set(names.split()) - set(found)


def test_python_names():
    assert not missing("GPUSpawner check configure release", gpu_spawner.__all__)
    assert list(inspect.signature(gpu_spawner.configure).parameters) == ["c"]
    inspect.signature(gpu_spawner.check).bind()  # it needs no argument
    inspect.signature(gpu_spawner.release).bind()
    assert "gpu_config" in gpu_spawner.GPUSpawner.class_trait_names(config=True)
    assert gpu_spawner.GPUSpawner.__name__ == "GPUSpawner"  # by which `c.GPUSpawner` reaches it
    assert entry_points(group="jupyterhub.spawners")["gpu-spawner"].load() is gpu_spawner.GPUSpawner
    assert entry_points(group="console_scripts")["gpu-spawner"].load() is main


@pytest.mark.parametrize("place", CONFIG_KEYS)
def test_config_keys(place):
    section = GpuConfig
    for key in filter(None, place.split(".")):
        section = section_in(section.model_fields[key].annotation)
    assert not missing(CONFIG_KEYS[place], section.model_fields)


def test_request_keys():
    assert not missing("gpu_model gpu_count gpu_mode gpu_mig_profile gpu_min_memory_gb", REQUEST_KEYS)
    assert not missing("gpu_wait gpu_duration gpu_borrow gpu_account", REQUEST_KEYS)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_flags(command):
    parameters = reduce(lambda group, name: group.commands[name], command.split(), main).params
    flags = [flag for each in parameters for flag in each.opts]
    arguments = [each.name.upper() for each in parameters if isinstance(each, click.Argument)]
    assert not missing(FLAGS[command], flags + arguments)


def test_routes():
    apis = "offers usage activity change release extend me verdict runs bookings bookings/([^/]+)"
    assert not missing(apis, (route[0].removeprefix("/api/gpu/") for route in ROUTES))
    assert not missing("/gpu/admin /gpu/change /gpu/me", (route[0] for route in ROUTES))
    servers = (route[0].removeprefix("/gpu-spawner/api/") for route in routes(None, None, None, None))
    names = "gpus history stream warning keep notebooks/(pytorch|tensorflow) change change/stream release"
    assert not missing(f"{names} change/message extend", servers)
