"""Calls the hub's routes under `api/gpu`, with this server's own token."""

import json
import os
from contextlib import suppress
from typing import Any

from jupyter_server.utils import url_path_join
from tornado.httpclient import AsyncHTTPClient, HTTPClientError


def has_hub() -> bool:
    return all(map(os.environ.get, ("JUPYTERHUB_API_URL", "JUPYTERHUB_API_TOKEN")))


async def ask_hub(method: str, route: str, body: object = None) -> Any:
    """Returns the answer's JSON, if it has any. Raises for a refusal, and for no answer."""
    response = await AsyncHTTPClient().fetch(
        url_path_join(os.environ["JUPYTERHUB_API_URL"], "gpu", route),
        method=method,
        headers={
            "Authorization": f"token {os.environ['JUPYTERHUB_API_TOKEN']}",
            "Content-Type": "application/json",
        },
        body=json.dumps({} if body is None else body) if method == "POST" else None,
        request_timeout=10,
        # Set where the hub has `internal_ssl`.
        client_key=os.environ.get("JUPYTERHUB_SSL_KEYFILE"),
        client_cert=os.environ.get("JUPYTERHUB_SSL_CERTFILE"),
        ca_certs=os.environ.get("JUPYTERHUB_SSL_CLIENT_CA"),
    )
    return json.loads(response.body or "null")


def has_no_route(error: Exception) -> bool:
    return isinstance(error, HTTPClientError) and error.code in (404, 405)


def refusal_in(error: Exception) -> str | None:
    """The hub's reason. None if it gave no answer, or one that may be another the next time."""
    if not isinstance(error, HTTPClientError) or not error.response or error.code >= 500 or error.code == 429:
        return None
    return message_in(error)


def message_in(error: HTTPClientError) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(error.response.body if error.response else "")["message"])
    return str(error)
