"""What a hub process has only one of, and the configuration that it runs with."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from weakref import WeakKeyDictionary

from jupyterhub.app import JupyterHub
from kubespawner import KubeSpawner
from kubespawner.clients import load_config as load_cluster_config
from kubespawner.clients import shared_client
from traitlets.config import Config

from gpu_spawner.admin.metrics import start_metrics
from gpu_spawner.admin.routes import Survey
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.offers import Offer, find_offers
from gpu_spawner.claims.claim import ServerKey
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.store import StoredLine
from gpu_spawner.config.changes import ConfigStatus
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.hub.allowances import Allowances, Users
from gpu_spawner.hub.bookings import Bookings
from gpu_spawner.hub.checking import settings_of
from gpu_spawner.hub.drafts import FormDrafts, site_drafts
from gpu_spawner.hub.kept_places import KeptPlaces
from gpu_spawner.hub.overrides import GpuOverrides
from gpu_spawner.hub.reloading import LiveConfig
from gpu_spawner.hub.runs import Runs
from gpu_spawner.hub.strays import Strays
from gpu_spawner.hub.switching import Switches
from gpu_spawner.hub.time_limits import TimeLimits
from gpu_spawner.hub.upstream import hub_url_for_pods
from gpu_spawner.hub.users import running_pods, start_roster
from gpu_spawner.idle.reports import Reports
from gpu_spawner.kube.cluster import WatchedCluster
from gpu_spawner.usage.setup import start_ledger

FIRST_LIST_SECONDS = 1.0
"""With the wait for other claims to land, it stays well inside the two seconds in which a refusal is due."""


class Runtime:
    def __init__(
        self,
        cluster: WatchedCluster,
        hub: JupyterHub,
        site: Callable[[], GpuOverrides],
        live_config: LiveConfig,
        log: logging.Logger,
    ) -> None:
        """`site` gives a spawner that belongs to no user."""
        self.cluster, self._live_config, self._site = cluster, live_config, site
        db = getattr(hub, "db", None)
        self.users = Users(db, cluster.roster)
        self.strays = Strays(db, cache(lambda: hub_url_for_pods(site(), hub)), log)
        self.controller = Controller(cluster, self.allowances, log)
        self.ledger = start_ledger(self.controller, hub.db_url, hub.db_kwargs, log)
        self.stored_line = StoredLine(self.ledger.store, self.controller, self.ledger.first_read, log)
        self.kept_places = KeptPlaces(self.controller)
        self.switches = Switches(hub, self.controller, self.kept_places, log)
        self.time_limits = TimeLimits(hub, self.controller, self.allowances, self.ledger, self.switches, log)
        self.runs = Runs(hub, log)
        self.bookings = Bookings(
            db, self.controller, self.time_limits, lambda now: self.site_drafts.for_offers(now), log
        )
        self.reports = Reports(self.config.idle)
        self.controller.listeners.append(self.reports.note)
        self.survey = Survey(self.controller, self.reports, lambda now: self.site_drafts.for_offers(now))
        start_metrics(
            self.controller, self.ledger, self.reports, self.survey.look, lambda: self.config_status, log
        )
        live_config.listeners.append(self._reconfigure)
        self._following = asyncio.create_task(live_config.follow())
        self._has_listed = asyncio.create_task(self._first_list())
        self._taking_over = asyncio.create_task(self._take_over()) if db else None

    @property
    def config(self) -> GpuConfig:
        """It is replaced when its file changes, so keep neither it nor anything worked out from it."""
        return self.cluster.config

    @property
    def config_status(self) -> ConfigStatus:
        return self._live_config.status

    @property
    def is_misconfigured(self) -> bool:
        return not self._live_config.is_loaded

    def _reconfigure(self, config: GpuConfig) -> None:
        vars(self).pop("site_drafts", None)
        self.reports.configure(config.idle)
        self.cluster.reconfigure(config)

    @cached_property
    def site_drafts(self) -> FormDrafts:
        return site_drafts(self._site(), self.config)

    def allowances(self) -> Allowances:
        return Allowances(self.config, self.ledger, self.users.find)

    async def first_list(self) -> None:
        """Returns at once, except in the first moments after start-up."""
        if not self._has_listed.done():
            await asyncio.wait([self._has_listed], timeout=FIRST_LIST_SECONDS)

    async def _first_list(self) -> None:
        await self.cluster.first_list()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stored_line.has_tried.wait(), FIRST_LIST_SECONDS)

    async def _take_over(self) -> None:
        await self._has_listed
        await self.switches.resume()
        await self.stored_line.has_read.wait()
        await self.switches.end_orphaned_waits()

    async def offers(
        self, drafts: FormDrafts, allowance: Allowance, key: ServerKey | None = None
    ) -> list[Offer] | None:
        """Returns None if the offers cannot be known."""
        await self.first_list()
        snapshot = self.controller.snapshot(key)
        if self.is_misconfigured or not snapshot.is_readable:
            return None
        pods = drafts.for_offers(snapshot, self.cluster.constraints)
        return find_offers(snapshot, pods, self.config, allowance, with_out_of_service=True)


_runtimes: WeakKeyDictionary[asyncio.AbstractEventLoop, Runtime] = WeakKeyDictionary()


def runtime_for(spawner: KubeSpawner) -> Runtime:
    """Returns the hub's one runtime. The first call makes it from that spawner's settings."""
    loop = asyncio.get_running_loop()
    if loop not in _runtimes:
        site = partial(settings_of, type(spawner), spawner.config)
        live_config = LiveConfig(spawner, site)
        if not spawner.has_gpu_routes:
            live_config.listeners.append(warn := partial(_warn_of_no_routes, spawner.log))
            warn(live_config.config)
        load_cluster_config(
            host=spawner.k8s_api_host,
            ssl_ca_cert=spawner.k8s_api_ssl_ca_cert,
            verify_ssl=spawner.k8s_api_verify_ssl,
        )
        hub = JupyterHub.instance() if JupyterHub.initialized() else JupyterHub(config=spawner.config)
        db = getattr(hub, "db", None)  # a spawner can be made without a hub, as in a site's own tests
        cluster = WatchedCluster(
            live_config.config,
            shared_client,
            spawner.namespace,
            spawner.log,
            spawner.component_label,
            spawner.enable_user_namespaces,
            db and start_roster(db),
        )
        for pod in running_pods(db) if db else ():
            cluster.server_pods.expect(*pod)
        _runtimes[loop] = Runtime(cluster, hub, site, live_config, spawner.log)
    return _runtimes[loop]


def _warn_of_no_routes(log: logging.Logger, config: GpuConfig) -> None:
    if config.idle:
        log.error("gpu_config.idle does nothing without the routes: call gpu_spawner.configure(c).")


def runtime_of_hub(spawner_class: type[GpuOverrides], config: Config) -> Runtime:
    """Returns the runtime for a caller that has no spawner, such as a route."""
    return _runtimes.get(asyncio.get_running_loop()) or runtime_for(settings_of(spawner_class, config))
