"""The routes under `gpu-spawner/api`. Reading is no activity, or an open panel would defeat the culler."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_path
from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web, websocket
from tornado.httpclient import HTTPClientError

from gpu_spawner.lab.change import Change, seconds_until
from gpu_spawner.lab.hub import ask_hub, has_hub, message_in
from gpu_spawner.lab.reporting import Reporting
from gpu_spawner.lab.sampler import Sampler
from gpu_spawner.lab.warning import StopWarning

AUTH_RESOURCE = "gpu-spawner"
MAX_BODY_BYTES = 1024


class _Route(APIHandler):
    auth_resource = AUTH_RESOURCE
    _track_activity = False

    def initialize(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.set_header("Cache-Control", "no-store")


class GpusRoute(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.finish(await self.sampler.latest(fresh=self.get_argument("fresh", "").lower() != "false"))


class HistoryRoute(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.finish(json.dumps(self.sampler.history.as_columns(), separators=(",", ":")))


class NotebookRoute(_Route):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        self.finish(await asyncio.to_thread(_read_notebook, name))


def _read_notebook(name: str) -> bytes:
    for folder in jupyter_path("gpu-spawner", "notebooks"):
        with suppress(OSError):
            return Path(folder, f"{name}.ipynb").read_bytes()
    raise web.HTTPError(404, f"The example notebook {name}.ipynb is not installed.")


def _no_answer(error: Exception) -> web.HTTPError:
    # Jupyter Server sends the message without filling in its arguments.
    return web.HTTPError(502, f"The hub did not answer: {error}")


class KeepRoute(APIHandler):
    auth_resource = AUTH_RESOURCE

    def initialize(self, reporting: Reporting | None) -> None:
        self.reporting = reporting

    @web.authenticated
    @authorized
    async def post(self) -> None:
        """The time until an idle server is stopped starts anew."""
        try:
            if self.reporting:
                await self.reporting.report(keep=True)
        except Exception as error:
            raise _no_answer(error) from None
        self.set_status(204)
        self.finish()


def _is_owner(handler: JupyterHandler) -> bool:
    """JupyterHub's authorizer lets a guest do all that the owner may, so it cannot tell."""
    return has_hub() and bool(handler.current_user.username == os.environ.get("JUPYTERHUB_USER"))


class _OwnersRoute(APIHandler):
    auth_resource = AUTH_RESOURCE
    _track_activity = False

    def initialize(self, change: Change, reporting: Reporting | None) -> None:
        self.change, self.reporting = change, reporting

    async def ask(self, question: Callable[[], Awaitable[None]]) -> None:
        """Puts it to the hub, if the caller may."""
        self.expect_owner()
        try:
            await question()
        except Exception as error:
            raise _no_answer(error) from None

    def expect_owner(self) -> None:
        if not _is_owner(self):
            raise web.HTTPError(403, "Only the owner of a server on a hub can do this.")

    def finish_with(self, status: int) -> None:
        self.set_status(status)
        self.finish()


class ChangeRoute(_OwnersRoute):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.ask(self.change.refresh)
        self.set_header("Cache-Control", "no-store")
        self.finish(self.change.message())

    @web.authenticated
    @authorized
    async def delete(self) -> None:
        await self.ask(self.change.leave)
        self.finish_with(204)


class MessageRoute(_OwnersRoute):
    @web.authenticated
    @authorized
    async def delete(self) -> None:
        await self.ask(self.change.forget_message)
        self.finish_with(204)


class ReleaseRoute(_OwnersRoute):
    @web.authenticated
    @authorized
    async def post(self) -> None:
        await self.ask(self.change.refresh)
        answer, finishing = self.change.answer, self.change.finishing
        if not answer:
            raise web.HTTPError(409, "This hub cannot take a GPU back. Stop the server on its home page.")
        if not answer["has_gpu"]:
            raise web.HTTPError(409, "This server has no GPU to give back.")
        if not finishing:
            raise web.HTTPError(501, "This server cannot tell when its work has finished.")
        finishing.begin()
        self.set_status(202)
        self.finish({"after_seconds": finishing.rest_seconds})

    @web.authenticated
    @authorized
    async def delete(self) -> None:
        self.expect_owner()
        if self.change.finishing and not self.change.finishing.call_off():
            raise web.HTTPError(409, "The server is already being stopped.")
        self.finish_with(204)


class ExtendRoute(_OwnersRoute):
    @web.authenticated
    @authorized
    async def post(self) -> None:
        self.expect_owner()
        if len(self.request.body) > MAX_BODY_BYTES:
            raise web.HTTPError(413, f"The body is at most {MAX_BODY_BYTES} bytes.")
        body = self.get_json_body()
        try:
            answer = await ask_hub("POST", "extend", body)
        except Exception as error:
            if not (isinstance(error, HTTPClientError) and error.code in (400, 409, 429)):
                raise _no_answer(error) from None
            self.set_status(error.code)
            self.finish({"message": message_in(error)})
            return
        # Every page hears the new end in the answer to this report, or else to the next.
        if self.reporting:
            with suppress(Exception):
                await self.reporting.report(keep=True)
        self.finish({"seconds": seconds_until(answer["ends_at"])})


class _Socket(WebSocketMixin, websocket.WebSocketHandler, JupyterHandler):
    auth_resource = AUTH_RESOURCE
    _sending: asyncio.Future[None] | None = None
    _next: bytes | None = None

    @ws_authenticated
    @authorized
    async def get(self, *args: Any, **kwargs: Any) -> None:
        await super().get(*args, **kwargs)

    def on_message(self, message: str | bytes) -> None:
        """A viewer has nothing to say."""

    def _send(self, message: bytes) -> None:
        # A viewer that has stopped reading gets only the last message, so that they do not pile up here.
        if self._sending:
            self._next = message
            return
        with suppress(websocket.WebSocketClosedError):
            self._sending = self.write_message(message)
            self._sending.add_done_callback(self._send_next)

    def _send_next(self, sent: asyncio.Future[None]) -> None:
        message, self._sending, self._next = self._next, None, None
        if not _has_failed(sent) and message:
            self._send(message)


class StreamRoute(_Socket):
    def initialize(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def open(self, *args: str, **kwargs: str) -> None:
        super().open(*args, **kwargs)
        self.sampler.watch(self._send)

    def on_close(self) -> None:
        self.sampler.unwatch(self._send)


class WarningRoute(_Socket):
    """Hidden pages keep this open too."""

    # The hub's proxy takes whatever a browser sends for activity, even the answer to a ping.
    ping_interval = 0

    def initialize(self, warning: StopWarning) -> None:
        self.warning = warning

    def open(self, *args: str, **kwargs: str) -> None:
        super().open(*args, **kwargs)
        self.warning.listeners.add(self._send)
        self._send(self.warning.message())

    def on_close(self) -> None:
        self.warning.listeners.discard(self._send)


class ChangeStreamRoute(_Socket):
    """Hidden pages keep this open too. A guest hears nothing."""

    ping_interval = 0  # as for the warning

    def initialize(self, change: Change) -> None:
        self.change = change

    def open(self, *args: str, **kwargs: str) -> None:
        super().open(*args, **kwargs)
        if _is_owner(self):
            self.change.listen(self._send)
        else:
            self._send(b"null")

    def on_close(self) -> None:
        self.change.unlisten(self._send)


def _has_failed(sent: asyncio.Future[None]) -> bool:
    """Unless this is asked, asyncio logs the failure, which only means that a viewer has left."""
    return sent.cancelled() or sent.exception() is not None


def routes(sampler: Sampler, reporting: Reporting | None, warning: StopWarning, change: Change) -> list[Any]:
    handlers = {
        "gpus": GpusRoute,
        "history": HistoryRoute,
        "stream": StreamRoute,
        "notebooks/(pytorch|tensorflow)": NotebookRoute,
    }
    owners = {
        "change": ChangeRoute,
        "change/message": MessageRoute,
        "extend": ExtendRoute,
        "release": ReleaseRoute,
    }
    for_owners = {"change": change, "reporting": reporting}
    return [
        *((f"/gpu-spawner/api/{path}", handler, for_owners) for path, handler in owners.items()),
        *((f"/gpu-spawner/api/{path}", handler, {"sampler": sampler}) for path, handler in handlers.items()),
        ("/gpu-spawner/api/change/stream", ChangeStreamRoute, {"change": change}),
        ("/gpu-spawner/api/keep", KeepRoute, {"reporting": reporting}),
        ("/gpu-spawner/api/warning", WarningRoute, {"warning": warning}),
    ]
