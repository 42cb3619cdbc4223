"""Every private name of JupyterHub and KubeSpawner that we use, and what differs between hub 5 and 6.

tests/hub/test_upstream.py fails if upstream changes one of these, or if another module uses one.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import jupyterhub
import jupyterhub.spawner
from jupyterhub import orm
from jupyterhub.handlers.base import BaseHandler
from jupyterhub.utils import url_path_join
from kubespawner import KubeSpawner
from tornado.httputil import HTTPServerRequest
from tornado.web import HTTPError

from gpu_spawner.admission.verdicts import Refusal

_IS_HUB_5 = jupyterhub.version_info[0] < 6

Settings = dict[str, Any]
START_SCOPE = "servers" if _IS_HUB_5 else "start:servers"


class UpstreamSteps(KubeSpawner):
    """Gives our subclasses a method to override for each step of a spawn that has no public hook."""

    def _apply_overrides(self, spawner_override: Settings) -> None:
        self.on_overrides(spawner_override)

    def on_overrides(self, overrides: Settings) -> None:
        """Groups and profiles both change the spawner through this, so it is where that can be undone."""
        super()._apply_overrides(overrides)

    async def _run_apply_user_options(self, user_options: Settings) -> None:
        await self.on_user_options(user_options)

    async def on_user_options(self, user_options: Settings) -> None:
        """It runs the site's `apply_user_options`, a setting that we cannot take for ourselves."""
        await super()._run_apply_user_options(user_options)

    async def _make_create_pod_request(self, pod: Any, request_timeout: float) -> bool:
        return await self.on_create_pod(pod, request_timeout)

    async def on_create_pod(self, pod: Any, request_timeout: float) -> bool:
        """The only step between `modify_pod_hook` and the API server. False asks KubeSpawner to try again.

        `after_pod_created_hook` would be too late to edit the pod, or to wait when a quota rejects it.
        """
        return bool(await super()._make_create_pod_request(pod, request_timeout))

    def is_api_server_back(self) -> bool:
        return False

    async def _start_reflector(self, kind: str, *args: Any, **kwargs: Any) -> Any:
        """Keeps KubeSpawner's watches, which all spawners share, alive through refusals and outages.

        A refusal cancels `progress` at once. If that was starting the events reflector, KubeSpawner would
        leave it half started, and every later spawn would wait for it in vain.
        """
        key, start_theirs = (
            self._get_reflector_key(kind),
            partial(super()._start_reflector, kind, *args, **kwargs),
        )

        def should_replace(reflector: Any) -> bool:
            """KubeSpawner replaces a dead watch only when its own timeout ends a spawn. Ours is first."""
            has_tried = reflector and reflector.first_load_future.done()
            is_dead = has_tried and (not reflector.watch_task or reflector.watch_task.done())
            return bool(is_dead and self.is_api_server_back())

        async def start() -> Any:
            # With no `await` before KubeSpawner swaps them, or a poll could find a second one, still empty.
            if not should_replace(old := self.reflectors.get(key)):
                return await start_theirs()
            try:
                return await start_theirs(replace=True)
            except Exception:
                self.reflectors[key] = old  # to an empty one, every server would seem to have stopped
                raise

        # A shield yields to the event loop, which the poll after a refusal must not do: see `Launch.refuse`.
        reflector = self.reflectors.get(key)
        is_loaded = reflector and reflector.first_load_future.done() and not should_replace(reflector)
        return await (start() if is_loaded else asyncio.shield(start()))


def has_listed_pods(spawner: KubeSpawner) -> bool:
    """KubeSpawner keeps a watch whose first list failed, and takes its empty list for the truth."""
    first_list = spawner.pod_reflector and spawner.pod_reflector.first_load_future
    return bool(first_list and first_list.done() and not (first_list.cancelled() or first_list.exception()))


async def watch_pods(spawner: KubeSpawner) -> None:
    """Starts or replaces KubeSpawner's watch. Its `poll` would too, but may also delete the pod."""
    await spawner._start_watching_pods()


def hub_url_for_pods(spawner: KubeSpawner, app: Any) -> str:
    """The `JUPYTERHUB_API_URL` of this hub's pods, as `get_env` works it out. That method needs a user."""
    if isinstance(sites_own := spawner.environment.get("JUPYTERHUB_API_URL"), str):
        return sites_own
    url = str(app.hub.api_url)
    if spawner.hub_connect_url is None:
        return url
    return str(url_path_join(spawner.hub_connect_url, urlsplit(url).path))


def apply_overrides(spawner: KubeSpawner, overrides: Settings) -> None:
    """Applies them by KubeSpawner's own rules, which merge dicts and call callables."""
    spawner._apply_overrides(overrides)


def apply_profile(spawner: KubeSpawner, slug: str, profiles: list[Settings]) -> None:
    """Applies one profile and its options. `load_user_options` would copy every profile each time."""
    spawner._load_profile(slug, profiles)


def complete_profiles(spawner: KubeSpawner, profiles: Any) -> list[Settings]:
    """Returns the profiles as a list, with the slugs and the defaults that KubeSpawner fills in."""
    return spawner._get_initialized_profile_list(spawner._sorted_dict_values(profiles)) or []


def expand(spawner: KubeSpawner, template: str) -> str:
    """Fills in `{username}` and the like."""
    return str(spawner._expand_all(template))


def has_own_form(spawner: KubeSpawner) -> bool:
    """Whether the site has replaced KubeSpawner's reader of the form, which knows only of profiles."""
    return getattr(spawner.options_from_form, "__func__", None) is not KubeSpawner._options_from_form


def own_trait_values(twin: KubeSpawner, copy: Callable[[Settings], Settings]) -> None:
    """A copied spawner shares its dicts and lists with the original. Setting each trait would be slow."""
    twin._trait_values = copy(twin._trait_values)


def spawn_future(spawner: KubeSpawner) -> "asyncio.Future[None] | None":
    """Done when the hub has finished with the spawn. `spawner.pending` ends before its clean-up does."""
    future: asyncio.Future[None] | None = spawner._spawn_future
    return future


def handler_without_request(app: Any, user: Any) -> BaseHandler:
    """Only a handler can stop and start a server with its route, and within the hub's limits."""
    connection: Any = SimpleNamespace(set_close_callback=lambda callback: None)
    request = HTTPServerRequest("POST", app.hub.base_url, connection=connection)
    handler = BaseHandler(app.tornado_application, request)
    handler._jupyterhub_user = user
    return handler


def fresh_spawner(user: Any, name: str) -> Any:
    """The spawner that the next spawn will use. Hub 6 does not keep the one that replaces a failed one."""
    user.get_spawner(name, replace_failed=True)
    return user.spawners[name]


def scratch_spawner(user: Any, name: str, options: Settings) -> Any:
    """A spawner that the hub does not know of. The user's own methods would save a server of that name."""
    known = user.orm_spawners.get(name)
    spawner = user.spawner_class(
        user=user,
        orm_spawner=orm.Spawner(name=name),
        hub=user.settings["hub"],
        authenticator=user.authenticator,
        config=user.settings["config"],
        user_options=options,
        _deprecated_db_session=user.db,
    )
    spawner.load_state((known and known.state) or {})
    return spawner


def log_name(spawner: KubeSpawner) -> str:
    """Names a server as the hub's own log does."""
    return f"{spawner.user.name}:{spawner.name}".removesuffix(":")


def refusal_status(refusal: Refusal) -> int:
    """It is always 4xx, because hub 6 counts any other toward `consecutive_failure_limit`."""
    return 400 if refusal.reason in ("malformed", "impossible") else 409


def refusal_error(refusal: Refusal) -> Exception:
    status = refusal_status(refusal)
    error: Any
    if _IS_HUB_5:
        error = HTTPError(status, "%s", refusal.message)
    else:
        reason = f"gpu_{refusal.reason}"
        error = jupyterhub.spawner.SpawnException(refusal.message, reason=reason, status_code=status)
    error.jupyterhub_message, error.gpu_reason = refusal.message, refusal.reason
    assert isinstance(error, Exception)
    return error


def exempt_from_failure_limit(spawner: KubeSpawner) -> None:
    """Hub 5 counts every failed spawn, and exits after `consecutive_failure_limit` of them in a row."""
    if not (_IS_HUB_5 and spawner.handler and spawner._spawn_future):
        return
    settings = spawner.handler.settings  # the user's `settings` are a copy

    def uncount(future: Any) -> None:
        # Runs right after the hub's own callback has counted, so no other spawn sees the higher count.
        if not future.cancelled() and future.exception():
            settings["failure_count"] -= 1

    spawner.consecutive_failure_limit = 0  # the hub discards this instance before the next spawn
    spawner._spawn_future.add_done_callback(uncount)


def strip_option_prefix(key: str) -> str:
    """Hub 6 strips `opt-` from a link's keys. Doing so for ours on hub 5 makes one link work on both."""
    return key.removeprefix("opt-") if _IS_HUB_5 else key


class WithoutActivity(BaseHandler):
    """For a route that a page polls. An open tab must not keep its user from being culled."""

    def _record_activity(self, obj: Any, timestamp: Any = None) -> bool:
        return False
