"""Lists and watches one kind of object, keeps a record of each, and knows when the records are stale."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

from gpu_spawner.kube import PAGE_SIZE

Record = TypeVar("Record")

# A watch on a hung API server looks the same as a quiet one. So the server is asked to end each watch after
# this long, and a watch that outlasts the grace period counts as hung.
WATCH_SECONDS = 15
GRACE_SECONDS = 5
PAGE_SECONDS = 20
LONGEST_RETRY_SECONDS = 15
LONGEST_RETRY_AFTER_SECONDS = 300
OPTIONAL_RETRY_SECONDS = 60
_AT_A_TIME = 50


class _ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: object = None) -> None:
        super().__init__(f"{status} {message}")
        self.status = status
        seconds = str(retry_after)[:9]
        self.retry_after = min(int(seconds), LONGEST_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0
        """The delay that the server asked for. Kubernetes gives `Retry-After` in seconds, never as a date."""


async def _in_turns(items: list[Record]) -> AsyncIterator[list[Record]]:
    """Yields the items in small batches, and lets the hub serve requests between batches."""
    for start in range(0, len(items), _AT_A_TIME):
        await asyncio.sleep(0)
        yield items[start : start + _AT_A_TIME]


class Informer(Generic[Record]):
    def __init__(
        self,
        what: str,
        consequence: str,
        request: Callable[..., Awaitable[Any]],
        reduce: Callable[[dict[str, Any]], Record | None],
        log: logging.Logger,
        on_change: Callable[[str, Record | None, Record | None], None] = lambda key, old, new: None,
        is_optional: bool = False,
    ) -> None:
        """`request` is one of the async client's `list_*` methods. `consequence` is logged if it fails.

        An optional kind is one that the cluster may lack or forbid. Failures to read it are not logged until
        it has been listed once.
        """
        self._is_optional = is_optional
        self.records: dict[str, Record] = {}
        self.has_listed = False
        self.is_live = False
        self.is_forbidden = False
        self.has_tried = asyncio.Event()
        self._what, self._consequence, self._log = what, consequence, log
        self._request, self._reduce, self._on_change = request, reduce, on_change
        self._reported: str | None = None
        self._heard_at: float | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def age(self) -> float | None:
        """Seconds since the records were last known to be current.

        It normally stays below `WATCH_SECONDS`.
        """
        return None if self._heard_at is None else time.monotonic() - self._heard_at

    def start(self) -> None:
        """Runs in the background. A second call lists and reduces every object anew, keeping the records."""
        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(self.run())

    async def run(self) -> None:
        delay = 0.25
        version: str | None = None
        while True:
            try:
                version = version or await self._list()
                while True:
                    version = await self._watch(version)
                    delay = 0.25
            except Exception as error:
                status, asked = (
                    (error.status, error.retry_after) if isinstance(error, _ApiError) else (None, 0)
                )
                # After a 429 the watch resumes, because a new list would add to the server's load.
                if status != 429:
                    version = None
                if self._is_optional and not self.has_listed:
                    self.has_tried.set()
                    if status in (403, 404):
                        await asyncio.sleep(OPTIONAL_RETRY_SECONDS)
                elif status != 410:  # A 410 is routine: the resource version or the page token has expired.
                    self._fail(error)
                if not isinstance(error, TimeoutError):  # A timeout has already been a long enough pause.
                    await asyncio.sleep(max(asked, delay * random.uniform(0.8, 1)))
                delay = min(delay * 2, LONGEST_RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        self.is_live = False
        self.has_tried.set()
        forbidden = self.is_forbidden = isinstance(error, _ApiError) and error.status == 403
        trouble = "lacks the permission to list and watch" if forbidden else "cannot read"
        if trouble != self._reported:
            self._reported = trouble
            detail = str(error) or type(error).__name__
            self._log.warning(
                "gpu-spawner %s %s, so %s. (%s)", trouble, self._what, self._consequence, detail
            )

    @asynccontextmanager
    async def _get(self, seconds: float, **parameters: object) -> AsyncIterator[Any]:
        async with asyncio.timeout(seconds):
            # The response is read as raw JSON, because the client's model classes cost far more than the
            # parsing.
            response = await self._request(_preload_content=False, **parameters)
            try:
                if response.status != 200:
                    raise _ApiError(response.status, response.reason, response.headers.get("Retry-After"))
                yield response
            finally:
                response.release()

    async def _list(self) -> str:
        found: dict[str, Record | None] = {}
        token = None
        while True:
            async with self._get(PAGE_SECONDS, limit=PAGE_SIZE, _continue=token) as response:
                page = json.loads(await response.read())
            async for items in _in_turns(page.get("items") or []):
                found.update(map(self._read, items))
            if not (token := page["metadata"].get("continue")):
                break
        # New objects are added before old ones are removed, so that no GPU in use looks free in between.
        async for keys in _in_turns([*found, *(self.records.keys() - found.keys())]):
            for key in keys:
                self._set(key, found.get(key))
        self.has_listed = True
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        async with self._get(
            WATCH_SECONDS + GRACE_SECONDS,
            watch=True,
            resource_version=version,
            allow_watch_bookmarks=True,
            timeout_seconds=WATCH_SECONDS,
        ) as response:
            self.is_live, self.is_forbidden, self._heard_at = True, False, time.monotonic()
            self.has_tried.set()
            if self._reported:
                self._reported = None
                self._log.info("gpu-spawner can read %s again.", self._what)
            unfinished = b""
            async for chunk in response.content.iter_chunked(2**16):
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in filter(None, lines):
                    version = self._apply(json.loads(line))
                self._heard_at = time.monotonic()
                # A backlog of events is read without ever waiting, and would otherwise block the event loop.
                await asyncio.sleep(0)
        await asyncio.sleep(0.05)  # This pause prevents a busy loop if a proxy ends every watch at once.
        return version

    def _apply(self, event: dict[str, Any]) -> str:
        item = event["object"]
        if event["type"] == "ERROR":
            retry_after = (item.get("details") or {}).get("retryAfterSeconds")
            raise _ApiError(item.get("code", 500), item.get("message", ""), retry_after)
        if event["type"] != "BOOKMARK":
            key, record = self._read(item)
            self._set(key, None if event["type"] == "DELETED" else record)
        return str(item["metadata"]["resourceVersion"])

    def _read(self, item: dict[str, Any]) -> tuple[str, Record | None]:
        metadata = item["metadata"]
        try:
            return metadata["uid"], self._reduce(item)
        except Exception:
            self._log.exception("gpu-spawner leaves out %s, one of the %s.", metadata["name"], self._what)
            return metadata["uid"], None

    def _set(self, key: str, new: Record | None) -> None:
        old = self.records.get(key)
        if new == old:
            return
        if new is None:
            del self.records[key]
        else:
            self.records[key] = new
        self._on_change(key, old, new)
