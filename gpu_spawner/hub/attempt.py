"""One spawn while it is under way: what is known about it, and what its user is told."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn
from urllib.parse import urlencode

from jupyterhub.utils import url_path_join
from markupsafe import Markup

from gpu_spawner.broker.broker import Broker
from gpu_spawner.broker.line import Ticket
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.core.verdicts import Refusal
from gpu_spawner.hub import compat
from gpu_spawner.hub.metrics import count_refusal
from gpu_spawner.hub.reach import Settings, node_requirements, placing_settings
from gpu_spawner.hub.rehearsal import ModelKeys

CANCEL_ROUTE = "/gpu/cancel"
CANCELLED = Refusal("cancelled", "You cancelled the start of this server.")
POLL_SECONDS = 0.2

_RAW = Markup('<details class="small text-body-secondary"><summary>Kubernetes says</summary>{}</details>')
_CANCEL = Markup(' <a href="{}">Cancel</a>')


@dataclass(eq=False)
class Attempt:
    spawner: Any
    broker: Broker
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    grant: Grant | None = None
    """Of the user's request."""
    placed_by: Grant | None = None
    """That one, or the grant of a pod for which the site asked. None: it is no GPU pod, or not yet."""
    model_keys: ModelKeys = ()
    site_settings: Settings | None = None
    ticket: Ticket | None = None
    wait_until: float | None = None
    """On the monotonic clock, if the user will wait."""
    start_timeout: float | None = None
    """The site's, if the hub's has been lengthened."""
    overrides: dict[str, Any] = field(default_factory=dict)
    has_pod: bool = False
    """Whether a GPU pod has been created."""
    is_cancelled: bool = False
    is_over: bool = False
    news: list[dict[str, Any]] = field(default_factory=list)
    """Progress events."""

    def note_site_settings(self) -> Settings:
        """Those that place a pod, as they were at the first call. That is before any profile is applied."""
        self.site_settings = self.site_settings or placing_settings(partial(getattr, self.spawner))
        return self.site_settings

    @cached_property
    def site_wide(self) -> set[Requirement]:
        return node_requirements(self.note_site_settings())

    def tell(self, sentence: str, raw: str = "", may_cancel: bool = False, **more: object) -> None:
        if self.news and self.news[-1]["message"] == sentence:
            return
        html = Markup.escape(sentence) + (_CANCEL.format(self._cancel_url) if may_cancel else "")
        html += _RAW.format(raw) if raw else ""
        self.news.append({"message": sentence, "html_message": str(html), **more})

    def override(self, **settings: object) -> None:
        """Set the spawner's settings for the rest of this spawn, whatever its profile says."""
        self.overrides |= {key: value for key, value in settings.items() if self.spawner.has_trait(key)}
        self.spawner._apply_overrides(self.overrides)

    async def refuse(self, refusal: Refusal) -> NoReturn:
        count_refusal(refusal.reason)
        self.broker.release(self.id)
        # The hub polls as it cleans up, and meanwhile its progress route answers "not starting" instead of
        # with the refusal. Only the first poll has to wait, for KubeSpawner's pod list: get that done here.
        with suppress(Exception):
            await self.spawner.poll()
        compat.exempt_from_failure_limit(self.spawner)
        raise compat.refusal_error(refusal) from None

    @property
    def _cancel_url(self) -> str:
        spawner = self.spawner
        if not spawner.has_gpu_routes:
            return str(url_path_join(spawner.hub.base_url, "home"))  # it has a button to stop the server
        query = urlencode({"user": spawner.user.name, "server": spawner.name, "attempt": self.id})
        return f"{url_path_join(spawner.hub.base_url, CANCEL_ROUTE)}?{query}"
