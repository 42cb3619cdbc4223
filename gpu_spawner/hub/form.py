"""The spawner before a spawn: showing the selector, and reading a form or a link."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jupyterhub.spawner import Spawner
from jupyterhub.utils import maybe_future, url_path_join
from traitlets import Any as AnyTrait

from gpu_spawner import __version__
from gpu_spawner.core.admission import refuse
from gpu_spawner.core.limits import ANYONE, Allowance, allowance_of
from gpu_spawner.core.offers import Offer
from gpu_spawner.core.request import REQUEST_KEYS, MalformedRequest, Request, is_request_key, parse_form
from gpu_spawner.core.verdicts import Refusal
from gpu_spawner.hub import compat
from gpu_spawner.hub.metrics import count_refusal
from gpu_spawner.hub.overrides import ReversibleOverrides
from gpu_spawner.hub.reach import Reach, group_overrides_of, profiles_of
from gpu_spawner.hub.runtime import runtime_for
from gpu_spawner.hub.selector import render_selector

SELECTOR_ROUTE = "/api/gpu/selector"
STATIC_ROUTE = "/gpu/static/"
# A callable profile_list may ask another service, and an open form refreshes every few seconds.
_REACH_SECONDS = 60
# The hub may not read quotas, so after meeting one it offers the line for a while, even for free GPUs.
_QUOTA_SECONDS = 600

Fields = dict[str, list[str]]


class GpuForm(ReversibleOverrides):
    has_gpu_routes = False

    gpu_config = AnyTrait(
        {},  # not None, to which `c.GPUSpawner.gpu_config.update(...)` would silently do nothing
        config=True,
        help="""
        Settings for gpu-spawner: a dict, or the path of a YAML file. Every key is optional, and with
        none the cluster's GPUs are discovered and offered to everyone. It is read once for the whole hub,
        so a profile or a group cannot override it.
        """,
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gpu_runtime = runtime_for(self)
        self._reach: tuple[Reach, float] | None = None

    async def gpu_offers(self) -> list[Offer] | None:
        """What this user can pick, or None if that cannot be known."""
        return await self.gpu_runtime.offers(await self._gpu_reach(), self.gpu_allowance(is_new=True))

    def gpu_allowance(self, is_new: bool = False) -> Allowance:
        """For this server, or with `is_new` for one more beside all that the user has."""
        broker = self.gpu_runtime.broker
        if not (broker.config.limits or broker.config.reservations or broker.config.pod.scheduler):
            return ANYONE
        groups = {group.name: group for group in self.user.groups}
        allowance = allowance_of(self.user.name, groups, broker.config)
        held = broker.held_by_user(apart_from=None if is_new else (self.user.name, self.name))
        by_group = {
            name: sum(held[user.name] for user in groups[name].users) for name in allowance.group_caps
        }
        if allowance.gpu_hours_per_week is not None:
            ledger = self.gpu_runtime.ledger
            hours = ledger.hours_this_week(self.user.name)
            allowance = replace(allowance, hours_used=hours, knows_all_hours=ledger.has_read)
        return replace(allowance, held=held[self.user.name], group_held=by_group)

    async def _gpu_reach(self) -> Reach:
        if self._reach is None or time.monotonic() > self._reach[1]:
            config = self.gpu_runtime.broker.config
            try:
                reach = Reach(
                    self.site_value, config, await group_overrides_of(self), await profiles_of(self)
                )
            except Exception:
                # Such callables often need what `auth_state_hook` sets, which an API request does not run.
                self.log.debug(
                    "Offering GPUs to %s without the site's profiles", self.user.name, exc_info=True
                )
                return Reach(self.site_value, config)
            self._reach = reach, time.monotonic() + _REACH_SECONDS
        return self._reach[0]

    async def render_gpu_selector(self) -> str:
        broker, script, refresh = self.gpu_runtime.broker, None, None
        if self.has_gpu_routes:
            script = url_path_join(self.hub.base_url, STATIC_ROUTE, "selector.js")
            whose = urlencode({"user": self.user.name, "server": self.name})
            refresh = f"{url_path_join(self.hub.base_url, SELECTOR_ROUTE)}?{whose}"
        elif _hub_serves_script(self.user):
            script = url_path_join(self.hub.base_url, "static/gpu-spawner/selector.js")
        return render_selector(
            await self.gpu_offers(),
            self.gpu_allowance(is_new=True),
            broker.config,
            time.monotonic() < broker.line.quota_met_at + _QUOTA_SECONDS,
            script and f"{script}?v={__version__}",
            refresh,
        )

    async def get_options_form(self) -> str:
        # Before the site's form and outside it, because fancy-profiles replaces the element it is given.
        site_form = str(await maybe_future(super().get_options_form()) or "")
        if not self.gpu_allowance().has_no_gpus:
            return await self.render_gpu_selector() + site_form
        # With no form the hub replays the saved options, and a GPU among them would be refused for ever.
        saved = self.orm_spawner and self.orm_spawner.user_options
        if not site_form and isinstance(saved, dict) and saved.keys() & REQUEST_KEYS:
            sites = {key: value for key, value in saved.items() if key not in REQUEST_KEYS}
            self.orm_spawner.user_options = sites | Request().to_options()
        return site_form

    def run_options_from_form(self, form_data: Fields) -> Awaitable[dict[str, Any]]:
        return self._read_options(form_data, super().run_options_from_form)

    def options_from_query(self, query_data: Fields) -> Awaitable[dict[str, Any]]:
        ours = {key: name for key in query_data if is_request_key(name := compat.strip_option_prefix(key))}
        fields = {ours.get(key, key): values for key, values in query_data.items()}
        read = super().options_from_query
        if getattr(read, "__func__", None) is Spawner.options_from_query:
            read = super().run_options_from_form  # the same, but it also passes `spawner` if that is wanted
        return self._read_options(fields, read)

    async def _read_options(
        self, fields: Fields, read_site_fields: Callable[[Fields], Any]
    ) -> dict[str, Any]:
        """Only the request's form is checked here. Whether it can be had is judged when the server starts."""
        site_fields = {key: values for key, values in fields.items() if not is_request_key(key)}
        try:
            request = parse_form(fields)
            options = await _read_site_options(site_fields, read_site_fields)
            ours = request.to_options()
            if request.count and (clash := ours.keys() & options.keys()):
                raise MalformedRequest(
                    f"{min(clash)} is also an option of this profile: choose another profile."
                )
        except MalformedRequest as error:
            count_refusal("malformed")
            raise compat.refusal_error(await self.gpu_refusal_of(error)) from None
        return {**ours, **options}

    async def gpu_refusal_of(self, error: MalformedRequest) -> Refusal:
        reach, broker = await self._gpu_reach(), self.gpu_runtime.broker
        snapshot = broker.snapshot()
        return refuse(
            "malformed", str(error), reach.drafts(snapshot), snapshot, broker.config, self.gpu_allowance()
        )

    async def _run_apply_user_options(self, user_options: dict[str, Any]) -> None:
        """Keep our keys from the site's `apply_user_options`, which would warn of them or refuse them."""
        if not isinstance(user_options, dict):  # hub 5 takes any JSON as the REST body
            await super()._run_apply_user_options(user_options)
            return
        site_options = {key: value for key, value in user_options.items() if key not in REQUEST_KEYS}
        await super()._run_apply_user_options(site_options)
        user_options.update(site_options)


async def _read_site_options(fields: Fields, read: Callable[[Fields], Any]) -> dict[str, Any]:
    try:
        return await maybe_future(read(fields)) or {}
    except LookupError:
        if fields:
            raise
        return {}  # a link with only our keys starts the server as a REST call with only them would


def _hub_serves_script(user: Any) -> bool:
    """The wheel puts a copy among the hub's own static files, if both are installed in one prefix."""
    folder = getattr(user, "settings", {}).get("static_path", "")
    return bool(folder) and Path(folder, "gpu-spawner", "selector.js").is_file()
