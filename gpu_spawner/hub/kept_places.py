"""Tells users of a place in line that has outlasted a restart of the hub, or of how it ended."""

import time
import uuid
from typing import Any
from urllib.parse import urlencode

from jupyterhub.utils import url_path_join
from markupsafe import Markup

from gpu_spawner.admission.wording import duration
from gpu_spawner.claims.claim import ServerKey, Transition
from gpu_spawner.claims.controller import Controller

CANCEL_ROUTE = "/gpu/cancel"
CHANGE_ROUTE = "/gpu/change"
RESUME_ROUTE = "/api/gpu/resume"
HUB_RUN = uuid.uuid4().hex
"""A waiting page sends this back, which shows whether the hub has restarted since the page was made."""

_LOST = "The hub restarted before your server had started. Please start it again."
_NOTICE = Markup('<p class="alert alert-info" id="gpu-kept-place">{}</p>')
_LEAVE = Markup(' Starting with another choice gives that up, and so does <a href="{}">leaving the line</a>.')


def url_about(spawner: Any, route: str, **query: object) -> str:
    """One of our routes, with a query that names this server."""
    whose = {"user": spawner.user.name, "server": spawner.name}
    return f"{url_path_join(spawner.hub.base_url, route)}?{urlencode(whose | query)}"


def cancel_url(spawner: Any, claim_id: str) -> str:
    if not spawner.has_gpu_routes:
        return str(url_path_join(spawner.hub.base_url, "home"))  # it has a button to stop the server
    return url_about(spawner, CANCEL_ROUTE, attempt=claim_id)


def change_url(spawner: Any, **query: object) -> str:
    """The page on which a running server gets other GPUs. Request keys in `query` are picked on it."""
    return url_about(spawner, CHANGE_ROUTE, **query)


class KeptPlaces:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._endings: dict[ServerKey, str] = {}
        controller.listeners.append(self._note)

    def notice(self, spawner: Any) -> str:
        """What the spawn form says of the server's place, as HTML."""
        key = spawner.user.name, spawner.name
        if not ((claim := self._controller.kept_for(key)) and claim.standing):
            return str(_NOTICE.format(self._endings[key])) if key in self._endings else ""
        what, left = claim.standing.want.what, (claim.held_until or claim.deadline or 0) - time.time()
        if claim.state == "held":
            text = f"It is your turn for {what}. Press Start within {duration(left)}."
        else:
            place = f"number {claim.standing.number} in line for {what}"
            text = f"You are still {place}. Press Start to go on waiting."
        leave = _LEAVE.format(cancel_url(spawner, claim.id)) if spawner.has_gpu_routes else ""
        return str(_NOTICE.format(Markup.escape(text) + leave))

    def ending_of(self, key: ServerKey) -> str | None:
        """Why the server's last wait or change of GPU came to nothing, if no spawn was there to say so."""
        return self._endings.get(key)

    def note_ending(self, key: ServerKey, message: str) -> None:
        self._endings[key] = message

    def note_loss(self, key: ServerKey) -> None:
        self._endings.setdefault(key, _LOST)

    def forget(self, key: ServerKey) -> None:
        self._endings.pop(key, None)

    def _note(self, transition: Transition) -> None:
        claim = transition.after
        if claim.state == "ended" and claim.refusal and claim.has_waited and not claim.has_spawn:
            self._endings[claim.key] = claim.refusal.message
