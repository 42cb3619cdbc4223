"""Adds a refusal's `reason` to the hub's answers, so that a script need not parse the message."""

import json
from typing import Any

from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.apihandlers.users import SpawnProgressAPIHandler
from tornado.web import HTTPError

from gpu_spawner.hub.upstream import spawn_future


def reason_of(error: BaseException | None) -> str:
    """It is `other` for what JupyterHub or the site refuses in words of its own."""
    if reason := getattr(error, "gpu_reason", None):
        return str(reason)
    if isinstance(error, HTTPError):
        return {403: "forbidden", 429: "unavailable"}.get(error.status_code, "other")
    return "timed_out" if isinstance(error, TimeoutError) else "other"


def words_of(error: BaseException) -> str:
    """What a user may be told of an error."""
    if message := getattr(error, "jupyterhub_message", None):
        return str(message)
    if isinstance(error, HTTPError) and error.log_message:
        return error.log_message % error.args if error.args else error.log_message
    return "It did not answer in time." if isinstance(error, TimeoutError) else "The hub's log says why."


class ErrorHasReason(APIHandler):
    _reason_to_add: str | None = None

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        self._reason_to_add = reason_of(kwargs.get("exc_info", (None, None))[1])
        super().write_error(status_code, **kwargs)

    def write(self, chunk: Any) -> None:
        """JupyterHub builds an error's body and writes it in one step."""
        if self._reason_to_add:
            chunk, self._reason_to_add = (
                json.dumps({**json.loads(chunk), "reason": self._reason_to_add}),
                None,
            )
        super().write(chunk)


class FailedEventHasReason(SpawnProgressAPIHandler):
    async def get(self, user_name: str, server_name: str = "") -> None:
        # By the time of the last event, the hub may have replaced the spawner.
        user = self.find_user(user_name)
        spawner = user and user.spawners.get(server_name or "")
        self._spawn = spawn_future(spawner) if spawner else None
        await super().get(user_name, server_name)

    async def send_event(self, event: dict[str, Any]) -> None:
        if event.get("failed") and (spawn := self._spawn) and spawn.done():
            event = {**event, "reason": "cancelled" if spawn.cancelled() else reason_of(spawn.exception())}
        await super().send_event(event)
