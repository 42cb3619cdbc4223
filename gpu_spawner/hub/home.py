"""What the hub's home page and its "not running" page say of a user's servers."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, ParamSpec
from urllib.parse import parse_qs, urlsplit

from jupyterhub.handlers.base import BaseHandler
from jupyterhub.scopes import has_scope
from jupyterhub.user import User
from jupyterhub.utils import url_escape_path, url_path_join
from markupsafe import Markup

from gpu_spawner.admin.parts import templates_of
from gpu_spawner.admission.wording import duration, granted
from gpu_spawner.hub.kept_places import change_url, url_about
from gpu_spawner.hub.selector_terms import describe_end
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.stop_notice import title_of
from gpu_spawner.hub.times import iso, next_minute, time_tag

HOME_ROUTE = "/gpu/home"
EXTEND_ROUTE = "/api/gpu/extend"

_TEMPLATES = templates_of("gpu_spawner.hub")
_EXTENSIBLE = ("time_limit", "booking", "waiter")
"""A user can never put off an end that has another reason."""
_SWITCHING = Markup(
    '<meta http-equiv="refresh" content="0; url={0}">'
    '<p class="alert alert-info">This server is changing its GPU. <a href="{0}">See the progress</a>.</p>'
)

Arguments = ParamSpec("Arguments")


def _never_failing(render: Callable[Arguments, Markup]) -> Callable[Arguments, Markup]:
    """The rest of these pages is the hub's own, and must not fail with our part."""

    @wraps(render)
    def safely(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Markup:
        try:
            return render(*args, **kwargs)
        except Exception:
            logging.getLogger("JupyterHub").exception("gpu-spawner leaves its part out of a page.")
            return Markup()

    return safely


@_never_failing
def render_servers(user: User) -> Markup:
    """Says what each of the user's servers holds or waits for, or why it has stopped."""
    if not isinstance(user.spawner, GPUSpawner):
        return Markup()
    controller = user.spawner.gpu_runtime.controller
    # The hub makes no spawner for a named server that is stopped, and a user may have many of those.
    names = [
        name
        for name, saved in sorted(user.orm_spawners.items())
        if name in user.spawners
        or any(key.startswith("gpu_") for key in saved.state or ())
        or controller.of_server((user.name, name))
    ]
    servers = [_describe(user.spawners[name]) for name in names if user.allow_named_servers or not name]
    extend_url = partial(url_about, route=EXTEND_ROUTE)
    urls = {"change_url": change_url, "page_url": page_url, "extend_url": extend_url}
    return Markup(_TEMPLATES.get_template("servers.html").render(servers=servers, **urls).strip())


def _describe(spawner: GPUSpawner) -> dict[str, Any]:
    runtime, key = spawner.gpu_runtime, spawner.server_key
    claim = next((each for each in runtime.controller.of_server(key) if each.is_in_line), None)
    facts, running = spawner.gpu_facts, runtime.controller.running(key) if spawner.ready else None
    end = runtime.time_limits.end_of(running) if running else None
    return {
        "spawner": spawner,
        "title": title_of(spawner),
        "holds": facts and granted(facts),
        "claim": claim if claim and claim.standing else None,
        "held_for": claim and claim.state == "held" and duration((claim.held_until or 0) - time.time()),
        "starts_by": claim and claim.starts_by and time_tag(next_minute(claim.starts_by)),
        "stop": end and describe_end(end),
        "ends_at": end and end.reason in _EXTENSIBLE and iso(end.at),
        "is_borrowed": bool(
            running and running.lease and running.lease.borrowed_at and not running.recalled_at
        ),
        "ending": runtime.kept_places.ending_of(key),
        "may_have_gpu": spawner.ready and spawner.may_have_gpus(),
    }


@_never_failing
def render_not_running(user: User, server: str, spawn_url: str, scopes: Collection[str]) -> Markup:
    """A guest of a shared server sees this page too, but can neither start the server nor change it."""
    spawner = user.spawners.get(server)
    may_start = has_scope(f"servers!server={user.name}/{server}", scopes, db=user.db)
    if not (may_start and isinstance(spawner, GPUSpawner)):
        return Markup()
    way_back = parse_qs(urlsplit(spawn_url).query).get("next", [""])[0]
    if spawner.gpu_switch:
        return _SWITCHING.format(change_url(spawner, next=way_back))
    return spawner.stop_notice(way_back)


def server_in_scope(handler: BaseHandler, name: str, server: str) -> GPUSpawner | None:
    """That server, if it exists and the caller may start and stop it."""
    user = handler.find_user(name)
    saved = user and user.orm_spawners.get(server)
    if not (saved and handler.get_scope_filter("servers")(saved, kind="server")):
        return None
    spawner = user.spawners[server]
    return spawner if isinstance(spawner, GPUSpawner) else None


def page_url(spawner: GPUSpawner, page: str) -> str:
    """The hub's own page "spawn" or "spawn-pending" for this server."""
    parts = spawner.user.escaped_name, url_escape_path(spawner.name)
    return str(url_path_join(spawner.hub.base_url, page, *parts))
