"""What is known about one spawn while it is under way."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from gpu_spawner.broker.line import Ticket
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.hub.rehearsal import ModelKeys

_RAW = Markup('<details class="small text-body-secondary"><summary>Kubernetes says</summary>{}</details>')
_CANCEL = Markup(' <a href="{}">Cancel</a>')


@dataclass
class Attempt:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    grant: Grant | None = None
    """Of the user's request."""
    placed_by: Grant | None = None
    """That one, or the grant of a pod for which the site asked. None: it is no GPU pod, or not yet."""
    model_keys: ModelKeys = ()
    site_wide: Collection[Requirement] = ()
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

    def tell(self, sentence: str, raw: str = "", cancel_url: str = "", **more: object) -> None:
        if self.news and self.news[-1]["message"] == sentence:
            return
        html = Markup.escape(sentence) + (_CANCEL.format(cancel_url) if cancel_url else "")
        html += _RAW.format(raw) if raw else ""
        self.news.append({"message": sentence, "html_message": str(html), **more})
