"""Extends JupyterHub's own handlers. `extra_handlers` cannot, because the hub's routes come before them."""

from jupyterhub import apihandlers, handlers
from jupyterhub.apihandlers.users import SpawnProgressAPIHandler, UserServerAPIHandler
from jupyterhub.handlers.pages import SpawnHandler

from gpu_spawner.admin.routes import NotesWhoStops
from gpu_spawner.hub.reasons import ErrorHasReason, FailedEventHasReason
from gpu_spawner.hub.second_choice import TakesSecondChoice

_MIXINS = {
    UserServerAPIHandler: (NotesWhoStops, ErrorHasReason),
    SpawnProgressAPIHandler: (FailedEventHasReason,),
    SpawnHandler: (TakesSecondChoice,),
}


def extend_handlers() -> None:
    """Ours go in front of whatever class each route has by now, which may be the site's own."""
    for routes in (handlers.default_handlers, apihandlers.default_handlers):
        for index, (pattern, handler, *rest) in enumerate(routes):
            for theirs, ours in _MIXINS.items():
                if issubclass(handler, theirs) and not issubclass(handler, ours):
                    # The hub's metrics name a handler by its module and its class.
                    extended = type(handler.__name__, (*ours, handler), {"__module__": handler.__module__})
                    routes[index] = (pattern, extended, *rest)
