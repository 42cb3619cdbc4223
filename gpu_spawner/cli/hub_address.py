"""Where a command finds the hub and its token."""

import os
import re
from urllib.parse import urlsplit

import click

TOKEN_VARIABLE = "JUPYTERHUB_API_TOKEN"

hub_option = click.option(
    "--hub",
    metavar="URL",
    help=f"Ask this hub, with the token in ${TOKEN_VARIABLE}. Left out in a user's server: its own hub.",
)


def api_url(hub: str | None) -> str | None:
    """The hub's API URL, given the address of any of its own pages. Raises ValueError for a bad one."""
    if not hub:
        return os.environ.get("JUPYTERHUB_API_URL", "").rstrip("/") or None
    try:
        parts = urlsplit(hub.strip())
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise ValueError("--hub must be an address such as https://jupyter.example.org")
    base = re.sub(r"/hub(/(?!hub(/|$)).*)?$", "", parts.path).rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{base}/hub/api"


def api_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    return token if re.fullmatch(r"[!-~]+", token) else None
