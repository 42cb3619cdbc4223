"""`gpu-spawner demo`."""

import secrets
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_spawner.cli.options import check_standard_input, plain_errors, say, site_pod
from gpu_spawner.cli.snapshots import saved_objects, saved_snapshot
from gpu_spawner.cli.sources import Source, named_groups, read_source
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.files import Check
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.sandbox import SandboxError

if TYPE_CHECKING:
    from gpu_spawner.sandbox.own_config import OwnConfig

_USUAL_PORT = 8000
_TO_TRY = """\
  Start without a GPU, and click `Get a GPU` in JupyterLab's status bar.
  A second user who picks the only H100 works while waiting. The A10G starts a machine.
  Leave a GPU server alone: after 3 minutes it counts down, and after 10 it stops.
  A GPU is yours for 2 hours, unless you ask for up to 8. JupyterLab shows the time left.
  `student` has limits, and 2 GPU-hours a week.
  A class has booked the 30 shared T4s, starting within 10 minutes. `student` is in it.
  `admin` has the page GPUs: who holds what, the week's timetable, and made-up usage.
"""


@click.command()
@click.option(
    "--port", type=click.IntRange(1, 65535), help=f"The hub's port.  [default: {_USUAL_PORT}, if free]"
)
@click.option(
    "--password", envvar="GPU_SPAWNER_DEMO_PASSWORD", show_envvar=True, help="Require this to log in."
)
@click.option(
    "--config", "config_file", metavar="FILE", help="Your own gpu_config, or the Helm chart's values."
)
@click.option(
    "--from",
    "dumps",
    metavar="DUMP",
    multiple=True,
    help="Copy the nodes in saved `kubectl get nodes,pods -A -o yaml`. May be repeated.",
)
def demo(port: int | None, password: str | None, config_file: str | None, dumps: Sequence[str]) -> None:
    """Run a hub on a local Kubernetes with simulated GPUs.

    Whoever logs in can run code as you, so set a password on a machine that you share.
    """
    check_standard_input(config_file, *dumps)
    if sys.platform != "linux":
        raise click.ClickException("the demo runs on Linux only")
    # SIGINT is included, because a shell starts background commands with that signal ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), plain_errors():
            _run(port, password, config_file, dumps)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"the demo needs gpu-spawner's `demo` extra: {error}") from None
    except (SandboxError, OSError) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def _step(doing: str) -> Iterator[None]:
    click.echo(f"{doing} ...", err=True)
    started = time.monotonic()
    yield
    click.echo(f"  done in {time.monotonic() - started:.0f} s", err=True)


def _run(port: int | None, password: str | None, config_file: str | None, dumps: Sequence[str]) -> None:
    from gpu_spawner.hub.offline import OfflineSite
    from gpu_spawner.sandbox import demo as parts
    from gpu_spawner.sandbox.autoscaler import Autoscaler
    from gpu_spawner.sandbox.cluster import DRA_RULES, GPU_RULES, Sandbox
    from gpu_spawner.sandbox.hub import Hub
    from gpu_spawner.sandbox.own_config import OwnConfig
    from gpu_spawner.sandbox.processes import is_free
    from gpu_spawner.sandbox.programs import cache_folder, install_programs

    if port and not is_free(port):
        raise SandboxError(f"port {port} is not available: choose another with --port")
    is_stock, check = not (config_file or dumps), OfflineSite().check
    source = read_source(config_file, check) if config_file else Source({}, GpuConfig(), lambda place: 1)
    objects = _copy_of(dumps, source.config) if dumps else parts.cluster_objects()
    members = parts.MEMBERS if is_stock else parts.members_of(named_groups(source.config))
    with ExitStack() as stack:
        with _step(f"Installing Kubernetes into {cache_folder()} (the first time only; 800 MB on disk)"):
            install_programs()
        with _step("Starting Kubernetes with simulated GPU nodes"):
            sandbox = stack.enter_context(Sandbox())
            sandbox.create(*objects)
        with _step("Starting JupyterHub"):
            port = port or (_USUAL_PORT if is_free(_USUAL_PORT) else None)
            account = sandbox.hub_account("hub", GPU_RULES + DRA_RULES)
            token = secrets.token_hex() if is_stock else None
            hub = Hub(sandbox, "hub", account, parts.hub_config(password, members, token), port)
            own = OwnConfig(sandbox.api, gpu_config := hub.folder / "gpu_config.yaml")
            if is_stock:
                gpu_config.write_text(parts.GPU_CONFIG)
                parts.make_up_usage(hub.folder)
            else:
                _apply(own, source)
            stack.enter_context(Autoscaler(sandbox.api, parts.node_groups() if is_stock else own.node_groups))
            hub.start()
            if token:
                parts.book_class(hub.url, token)
            (run_settings := hub.folder / "run.sh").write_text(parts.settings_for_runs(hub.url, password))
        stack.callback(click.echo, "\nStopping ...", err=True)
        is_followed = config_file and Path(config_file).is_file()
        say(
            f"\nTo look behind the scenes, in another terminal:\n"
            f"  export KUBECONFIG={sandbox.control_plane.kubeconfig}\n"
            f"  {sandbox.programs / 'kubectl'} get pods -A -o wide\n"
            f"  {Path(sys.executable).with_name('gpu-spawner')} inventory --config {gpu_config}\n"
            f"Logs are in {hub.process.log.parent}.\n"
            f"\nTo try:\n{_TO_TRY if is_stock else _to_try_with(members)}"
            f"  Edit {config_file if is_followed else gpu_config}: the hub takes it up in a few seconds.\n"
            f"\nTo run a command on a GPU as `admin`, in another terminal:\n"
            f"  source {shlex.quote(str(run_settings))}\n"
            f"  gpu-spawner run -- gpu-spawner check    # names the GPU, and fails because it is simulated\n"
            f"\nCtrl-C stops the demo and deletes all of it, notebooks too.\n"
            f"\nLog in with any name and {'your' if password else 'any'} password at:",
            err=True,
        )
        click.echo(hub.url)
        if config_file and is_followed:
            for changed in _changes(config_file, source, check, lambda: hub.process.popen.poll() is None):
                say(f"{config_file} has changed.", err=True)
                _apply(own, changed)
        raise hub.process.failure(f"exited with status {hub.process.popen.wait()}")


def _copy_of(dumps: Sequence[str], config: GpuConfig) -> list[dict[str, Any]]:
    from gpu_spawner.sandbox.copies import copy_of
    from gpu_spawner.sandbox.objects import node

    saved = saved_objects(dumps)
    snapshot = saved_snapshot(dumps, saved, config)
    objects, plain_pod = copy_of(saved, snapshot.priorities), site_pod((), (), "")
    if any(kind in ("resourceclaim", "devicetaintrule") for kind, _ in saved):
        say(
            "ResourceClaims and DeviceTaintRules are not copied, so GPUs that come by DRA are free.", err=True
        )
    if not any(plain_pod.may_run_on(each) and not each.ailment for each in snapshot.fleet):
        say("No node takes servers without a GPU, so the demo adds the node demo-cpu.", err=True)
        objects.append(node("demo-cpu"))
    return objects


def _apply(own: "OwnConfig", source: Source) -> None:
    if left_out := own.apply(source.document, source.config):
        say(f"  The demo leaves out {', '.join(left_out)}.", err=True)


def _to_try_with(members: Mapping[str, str]) -> str:
    users = f"  Each group has a user of its name: {', '.join(members.values())}.\n" if members else ""
    return f"{users}  `admin` has the page GPUs, and can put users into groups on the page Admin.\n"


def _changes(path: str, source: Source, check: Check, goes_on: Callable[[], bool]) -> Iterator[Source]:
    """Yields each good version of the file. The hub never sees the file itself, so errors are told here."""
    told = None
    while goes_on():
        time.sleep(1)
        try:
            found, told = read_source(path, check), None
        except InputError as error:
            if told != (told := str(error)):
                say(f"The last good configuration stays in force:\n{error}", err=True)
            continue
        if repr(found.document) != repr(source.document):  # `!=` would miss a new order of keys
            yield (source := found)
