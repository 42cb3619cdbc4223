"""The hub's routes for runs, as their client sees them."""

import json
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urljoin

import requests

from gpu_spawner.cli.hub_address import TOKEN_VARIABLE, api_token, api_url
from gpu_spawner.cli.run.failures import RunFailure, tell, with_flags

PATIENCE_SECONDS = 300
REQUEST_SECONDS = 30
_SILENT_STREAM_SECONDS = 12
"""The hub writes to a progress stream every 8 seconds. If the hub is killed, its proxy leaves that open."""

Json = dict[str, Any]
Result = TypeVar("Result")


class Away(Exception):
    """No answer, or one that may be different in a moment."""


def patiently(attempt: Callable[[], Result], seconds: float = PATIENCE_SECONDS) -> Result:
    """Tries again while the attempt raises `Away`."""
    began: float | None = None
    has_told = False
    while True:
        try:
            return attempt()
        except Away as error:
            waited = time.monotonic() - (began := began or time.monotonic())
            if waited >= seconds:
                raise RunFailure(str(error), "unavailable") from None
            if waited >= 5 and not has_told:
                has_told = True
                tell(f"{error} Trying again for up to {seconds:.0f} seconds.")
            time.sleep(min(2, 0.2 + waited / 5))


class Connection(requests.Session):
    def __init__(self, token: str) -> None:
        super().__init__()
        self.authorization = f"token {token}"
        self.auth = self._authorize  # A plain header would give way to the user's .netrc.

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self.authorization
        return request

    def ask(self, method: str, url: str, **options: Any) -> requests.Response:
        """The token must not follow a redirect, which could lead to a login proxy's host."""
        options.setdefault("timeout", REQUEST_SECONDS)
        try:
            return self.request(method, url, allow_redirects=False, **options)
        except requests.RequestException as error:
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            raise Away(f"Cannot reach {url} ({cause}).") from None


def json_of(response: requests.Response) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(found := response.json(), dict):
            return found
    return {}


def _known(run: Json | None) -> Json:
    if not run:
        why = "The hub has ended the run: it was stopped or deleted, or this client was away for too long."
        raise RunFailure(why, "stopped")
    return run


class Hub:
    def __init__(self, address: str | None) -> None:
        """Asks the hub once, so that a wrong address or token fails at once."""
        try:
            api = api_url(address)
        except ValueError as error:
            raise RunFailure(str(error)) from None
        if not api:
            raise RunFailure("Give the hub's address with --hub.")
        self._api, self._is_inside = api, not address and "JUPYTERHUB_SERVICE_PREFIX" in os.environ
        if not (token := api_token()):
            raise RunFailure(f"There is no token. {self._advice()}", "forbidden")
        self.runs_command = "gpu-spawner runs" + (f" --hub {shlex.quote(address)}" if address else "")
        self.token, self._connection = token, Connection(token)
        facts = patiently(lambda: self._ask("GET", "/gpu/runs"), 0)
        if not (facts and "runs" in facts):
            raise RunFailure(
                f"{api} has no route for runs. Check the address, and that the hub's configuration calls "
                "gpu_spawner.configure(c)."
            )
        self.user: str = facts["user"]
        self.runs: list[Json] = facts["runs"]
        self._has_named_servers: bool = facts["named_servers"]
        self._proxy: str = facts["proxy_url"] if self._is_inside else api

    def _advice(self) -> str:
        page = f"{self._api.removesuffix('/api')}/token"
        if self._is_inside:
            public = os.environ.get("JUPYTERHUB_PUBLIC_HUB_URL")
            page = f"{public}token" if public else "the hub's Token page (File, Hub Control Panel, Token)"
        scopes = "`servers!user access:servers!user`"
        return f"Make one with the scopes {scopes} at {page}, and put it in ${TOKEN_VARIABLE}."

    def check_way_to_servers(self) -> None:
        """It is better known before a wait in line."""
        if self._is_inside:
            try:
                self._connection.ask("GET", urljoin(self._proxy, "/"), timeout=10)
            except Away as error:
                raise RunFailure(f"{error} Give the hub's public address with --hub.") from None

    def url_of(self, run: Json) -> str:
        return urljoin(self._proxy, str(run["url"]))

    def verdict(self, run_id: str, body: Json) -> Json:
        """Of the run's server, unless the run itself would be refused."""
        try:
            patiently(lambda: self._ask("PUT", f"/gpu/runs/{run_id}", json=body | {"dry_run": True}), 0)
        except RunFailure as error:
            return {
                "admitted": False,
                "reason": error.reason or "other",
                "message": error.message,
                "place": None,
            }
        request = {"params": {"server": f"run-{run_id}" * self._has_named_servers}, "json": body["options"]}
        return patiently(lambda: self._ask("POST", "/gpu/verdict", **request), 0) or {}

    def start(self, run_id: str, body: Json) -> Json:
        return _known(patiently(lambda: self._ask("PUT", f"/gpu/runs/{run_id}", json=body)))

    def report(self, run_id: str) -> Json:
        """Tells the hub that the run is still wanted, and returns how it stands. Raises `Away`."""
        return _known(self._ask("POST", f"/gpu/runs/{run_id}", json={}, timeout=15))

    def end(self, run_id: str, keep: bool, seconds: float = PATIENCE_SECONDS) -> bool:
        """Returns once the server has stopped, and says whether the hub still knew the run."""

        def attempt() -> bool:
            if answer := self._ask("DELETE", f"/gpu/runs/{run_id}", params={"keep": "1" * keep}):
                raise Away("The server has not stopped yet.")
            return answer is not None

        return patiently(attempt, seconds)

    def progress(self, server: str) -> Iterator[Json]:
        """It ends early if the server is not starting, or if the connection breaks."""
        path = f"servers/{server}" if server else "server"
        url = f"{self._api}/users/{quote(self.user, safe='')}/{path}/progress"
        with (
            suppress(Away, requests.RequestException),
            self._connection.ask("GET", url, stream=True, timeout=_SILENT_STREAM_SECONDS) as events,
        ):
            for line in events.iter_lines(chunk_size=None):
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

    def _ask(self, method: str, path: str, **options: Any) -> Json | None:
        """Returns None for a 404."""
        response = self._connection.ask(method, self._api + path, **options)
        code, body = response.status_code, json_of(response)
        if code < 300:
            return body
        message = with_flags(str(body.get("message") or f"{self._api} answers {code}."))
        if code == 404 and (body or path == "/gpu/runs"):  # A proxy that has just restarted has no routes.
            return None
        if code >= 500 or code in (404, 429):
            raise Away(message)
        if code == 403:
            message = f"{message} {self._advice()}"
        elif response.is_redirect:
            message = f"{self._api} leads to {response.headers['Location']}. Give the hub's own address."
        raise RunFailure(message, body.get("reason"))
