"""Loads `gpu_config` for the hub, and again whenever its file changes.

The file is read and compared, and not watched. A ConfigMap's volume changes by the swap of a symbolic link
above the file, which gives no event for the file itself, and a network file system gives none at all.
"""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kubespawner import KubeSpawner

from gpu_spawner.admission.wording import listing
from gpu_spawner.config.changes import ConfigStatus, take_up
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.files import blaming, check_not_empty, config_in, load_config, read_config_text
from gpu_spawner.hub.checking import check_overrides
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.store.threads import in_thread

POLL_SECONDS = 1
# A syntax error quotes its line, which may have `ledger_url` and its password.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*:\S*")


class LiveConfig:
    def __init__(self, spawner: KubeSpawner, site: Callable[[], KubeSpawner]) -> None:
        """`site` gives a spawner that belongs to no user."""
        source, self._site = spawner.gpu_config, site
        self._log: logging.Logger = spawner.log
        self._path = source if source and isinstance(source, str | os.PathLike) else None
        self._text: str | None = None
        self.listeners: list[Callable[[GpuConfig], None]] = []
        """Each is given a new configuration as it comes into force."""
        self.config, self.status = GpuConfig(), ConfigStatus(time.time())
        self.is_loaded = False
        """With `spawner_class` alone, a bad `gpu_config` is found too late to stop the hub."""
        try:
            if self._path:
                self._text = self._read()
                self.config = self._parse(self._text, spawner)
            else:
                self.config = load_config(source, partial(check_overrides, spawner))
            self.is_loaded = True
        except InputError as error:
            self._refuse(str(error))

    async def follow(self) -> None:
        """A text counts once it has been read twice running, so that a half-written file does not."""
        last = None
        while self._path:
            await asyncio.sleep(POLL_SECONDS)
            try:
                text, problem = await in_thread(self._read), None
            except InputError as error:
                text, problem = None, str(error)
            is_steady, last = last == (text, problem), (text, problem)
            if is_steady and problem:
                self._text = None
                self._refuse(problem)
            elif is_steady and text is not None and text != self._text:
                self._text = text
                await self._reload(text)

    def _read(self) -> str:
        assert self._path
        with blaming(self._path):
            return read_config_text(self._path)

    def _parse(self, text: str, spawner: KubeSpawner) -> GpuConfig:
        assert self._path
        with blaming(self._path):
            return config_in(text, partial(check_overrides, spawner))

    async def _reload(self, text: str) -> None:
        assert self._path
        try:
            with blaming(self._path):
                check_not_empty(text)
            self._take_up(await in_thread(partial(self._parse, text, self._site())))
        except InputError as error:
            self._refuse(str(error))
        except Exception as error:  # The site's own traits take part in the check.
            self._log.exception("gpu-spawner cannot check %s.", self._path)
            self._refuse(f"{self._path}: {type(error).__name__}: {error}")

    def _take_up(self, new: GpuConfig) -> None:
        config, awaited = take_up(self.config, new)
        if awaited:
            self._log.warning("gpu-spawner needs a restart of the hub to change %s.", listing(awaited))
        if awaited and not self.is_loaded:  # The hub has the defaults, and would record to the wrong ledger.
            self.status = replace(self.status, error=None, awaits_restart=awaited)
            return
        self.config, self.status, self.is_loaded = config, ConfigStatus(time.time(), None, awaited), True
        for listener in self.listeners:
            listener(config)
        self._log.info("gpu-spawner has taken up the changes in %s.", self._path)

    def _refuse(self, error: str) -> None:
        if (error := _CREDENTIALS.sub("...", error)) == self.status.error:
            return
        self.status = replace(self.status, error=error)
        outcome = "keeps its last good configuration" if self.is_loaded else "offers no GPUs"
        self._log.error("gpu-spawner %s until gpu_config is corrected:\n%s", outcome, error)
