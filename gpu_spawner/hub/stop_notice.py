"""Remembers why a GPU server stopped unasked, in the hub's database, and says so until its next start."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from jupyterhub.user import User
from jupyterhub.utils import url_path_join
from kubespawner import KubeSpawner
from markupsafe import Markup

from gpu_spawner.admission.wording import granted
from gpu_spawner.hub.stop_reasons import reason_of, restarted_for_memory, told
from gpu_spawner.hub.times import iso
from gpu_spawner.hub.upstream import has_own_form, spawn_future
from gpu_spawner.k8s.tree import Object

RESTART_ROUTE = "/gpu/restart"

_GRANT_KEY, _STOP_KEY, _IDLE_STOP_KEY = "gpu_grant", "gpu_stopped", "gpu_reclaimed"
_NOTICE = Markup('<div class="alert alert-info gpu-stopped"><p class="mb-0">{} {}</p>{}</div>')
_DATE = Markup('<time datetime="{}" data-gpu-time="date">{}</time>')
_BUTTONS = Markup(
    '<div class="d-flex flex-wrap gap-2 mt-2"><a class="btn btn-primary" href="{}">Resume with {}</a> '
    '<a class="btn btn-secondary" href="{}">Resume without a GPU</a></div>'
)


class StopNotice(KubeSpawner):
    gpu_stop: dict[str, Any] | None = None
    """The last stop, as docs/formats.md describes it."""
    _started_with: Mapping[str, Any] | None = None
    """The facts of the server's grant. Its pod may have gone by the time that the hub notices a stop."""
    _is_stop_explained = False

    @property
    def gpu_facts(self) -> Mapping[str, Any] | None:
        """The GPUs of the present server, with those keys of a grant that are known."""
        if self._started_with:
            return self._started_with
        pod = self.gpu_runtime.controller.pod_of(self.server_key)
        return {**(pod.grant or {}), "count": pod.gpus} if pod and self.is_present_pod(pod) else None

    def note_stop(self, reason: str, **details: object) -> None:
        """Call it before the stop. hub/stop_reasons.py has the reasons."""
        self._is_stop_explained = True
        if (facts := self.gpu_facts) and not self.gpu_switch:
            self.gpu_stop = {"at": time.time(), "reason": reason, "grant": dict(facts), **details}

    def note_gpu_reclaim(self, idle_seconds: float) -> None:
        self.note_stop("idle", idle_seconds=idle_seconds)

    def note_stop_by(self, caller: Any) -> None:
        """`caller` is the user or the service whose request stops the server."""
        if not isinstance(caller, User):
            self.note_stop("culler" if "cull" in caller.name else "service", detail=caller.name)
        elif caller.name != self.user.name:
            self.note_stop("admin")
        else:
            self.gpu_stop, self._is_stop_explained = None, True

    def stop_notice(self, next_url: str = "") -> Markup:
        """Says why the server stopped, with the buttons that start it again and then lead to `next_url`."""
        if not (stop := self.gpu_stop) or self.active:
            return Markup()
        buttons = Markup()
        # The site's reader of its form may set things on the spawner, which the saved options would lack.
        if self.has_gpu_routes and not has_own_form(self):
            query = {"user": self.user.name, "server": self.name} | ({"next": next_url} if next_url else {})
            url = f"{url_path_join(self.hub.base_url, RESTART_ROUTE)}?{urlencode(query)}"
            what = granted(stop["grant"]) if "grant" in stop else "the same GPU"
            buttons = _BUTTONS.format(f"{url}&gpu=same", what, f"{url}&gpu=none")
        return _NOTICE.format(title_of(self), _dated(told(stop, _when(stop["at"])), stop["at"]), buttons)

    def restart_notice(self) -> str:
        """Kubernetes restarts a killed container in its pod, and the hub then sees no stop."""
        if not (self.gpu_facts and (killed_at := restarted_for_memory(self._watched_pod()))):
            return ""
        at = datetime.fromisoformat(killed_at).timestamp()
        return _dated(f"It ran out of memory (RAM) on {_when(at)}, and was restarted with no kernels.", at)

    def _watched_pod(self) -> Object | None:
        return (
            self.pod_reflector.pods.get(f"{self.namespace}/{self.pod_name}") if self.pod_reflector else None
        )

    async def get_options_form(self) -> str:
        form: str = await super().get_options_form()
        if not (form and self.gpu_stop):
            return form
        return str(self.stop_notice(self.handler.get_argument("next", "") if self.handler else "")) + form

    def get_state(self) -> dict[str, Any]:
        stop = self.gpu_stop
        stop_key = _IDLE_STOP_KEY if stop and "idle_seconds" in stop else _STOP_KEY
        ours = {stop_key: stop, _GRANT_KEY: self._started_with}
        return {**super().get_state(), **{key: value for key, value in ours.items() if value}}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.gpu_stop = state.get(_STOP_KEY) or state.get(_IDLE_STOP_KEY)
        self._started_with = state.get(_GRANT_KEY)

    def clear_state(self) -> None:
        super().clear_state()
        self._started_with, self._is_stop_explained = None, False

    def start(self) -> Any:
        self.gpu_stop = None
        return super().start()

    async def on_create_pod(self, pod: Any, request_timeout: float) -> bool:
        grant = self.gpu_attempt.placed_by
        self._started_with = grant.facts if grant else None
        return bool(await super().on_create_pod(pod, request_timeout))

    async def poll(self) -> int | None:
        status: int | None = await super().poll()
        if status is not None:
            self._explain_stop()
        return status

    async def stop(self, now: bool = False) -> None:
        """KubeSpawner's `poll` calls this too, to delete the pod that says why its server has ended."""
        self._explain_stop()
        await super().stop(now=now)

    def _explain_stop(self) -> None:
        if self._is_stop_explained or not self.server or spawn_future(self) or not self.gpu_facts:
            return
        if (self.namespace, self.pod_name) in self.gpu_runtime.strays.stops.times:
            return  # the last hub began this stop, and only it knew why
        if self.pending == "stop":
            if self.has_gpu_routes:  # or else the user's own stops could not be told from others
                self.note_stop("hub")
        else:
            self._is_stop_explained = True
            if found := reason_of(self._watched_pod()):
                self.note_stop(found[0], detail=found[1])


def _when(seconds: float) -> str:
    return time.strftime("%d %B at %H:%M UTC", time.gmtime(seconds)).lstrip("0")


def _dated(sentence: str, at: float) -> Markup:
    """Marks the time in it, which the page's script then shows in the user's own zone."""
    return Markup.escape(sentence).replace(_when(at), _DATE.format(iso(at), _when(at)), 1)


def title_of(spawner: Any) -> str:
    name = getattr(spawner, "display_name", "") or spawner.name
    return f'Your server "{name}"' if spawner.name else "Your server"
