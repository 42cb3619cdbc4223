"""Adds our templates to the hub's, and our links to its navigation."""

from collections.abc import Callable

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, PrefixLoader
from jinja2.ext import Extension
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner import __version__
from gpu_spawner.admin.routes import ADMIN_ROUTE, ADMIN_SCOPES
from gpu_spawner.hub.form import STATIC_ROUTE
from gpu_spawner.hub.home import HOME_ROUTE, render_not_running, render_servers
from gpu_spawner.hub.kept_places import HUB_RUN, RESUME_ROUTE

_SITES = "gpu-spawner/sites/"
_STAND_INS = {
    "page.html": "gpu-spawner/navigation.html",
    **{
        f"{page}.html": f"gpu-spawner/{page}.html"
        for page in ("home", "not_running", "spawn", "spawn_pending")
    },
}


def add_templates(c: Config) -> None:
    """Adds a Jinja loader. With `template_paths`, our page.html would hide the site's, or theirs ours."""
    options = c.JupyterHub.jinja_environment_options
    if isinstance(options, LazyConfigValue):
        options = options.get_value({})
    extensions = [*options.get("extensions", ()), _Templates]
    c.JupyterHub.jinja_environment_options = {**options, "extensions": extensions}


class _Templates(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        assert environment.loader
        environment.loader = _Loader(environment.loader)
        environment.globals |= {
            "gpu_admin_route": ADMIN_ROUTE,
            "gpu_admin_scopes": ADMIN_SCOPES,
            "gpu_resume_route": f"{RESUME_ROUTE}?run={HUB_RUN}",
            "gpu_home_route": HOME_ROUTE,
            "gpu_home_script": f"{STATIC_ROUTE}home.js?v={__version__}",
            "gpu_extend_script": f"{STATIC_ROUTE}extend.js?v={__version__}",
            "gpu_times_script": f"{STATIC_ROUTE}times.js?v={__version__}",
            "gpu_servers": render_servers,
            "gpu_not_running": render_not_running,
        }


class _Loader(BaseLoader):
    """Answers for some of the hub's templates with one that extends whichever the hub would have used."""

    def __init__(self, hubs: BaseLoader) -> None:
        self._hubs = hubs
        ours = ChoiceLoader([PackageLoader("gpu_spawner.hub"), PackageLoader("gpu_spawner.admin")])
        self._all = ChoiceLoader([hubs, PrefixLoader({"gpu-spawner": ours})])

    def get_source(
        self, environment: Environment, template: str
    ) -> tuple[str, str | None, Callable[[], bool] | None]:
        if template.startswith(_SITES):
            return self._hubs.get_source(environment, template.removeprefix(_SITES))
        return self._all.get_source(environment, _STAND_INS.get(template, template))
